"""Call TensorFlow's converter on a SavedModel, for a float flatbuffer and nothing more.

`import tensorflow` takes seconds, and `tf.lite` then loads the model twice in Python before its
C++ code reads it again. So we load that code alone, which also reads the Keras 2 SavedModels
that Python cannot.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from quantkit.errors import QuantkitError

_LITE = "tensorflow.compiler.mlir.lite"
_FUNCTIONS = "tensorflow.compiler.mlir.quantization.tensorflow.python.pywrap_function_lib"


class NativeConverterMissingError(Exception):
    """This release of TensorFlow keeps its converter elsewhere, or calls it differently."""


def tensorflow_folder() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or not spec.submodule_search_locations:
        raise QuantkitError(
            "Reading a SavedModel or Keras file needs TensorFlow. Run: pip install tensorflow"
        )
    return Path(spec.submodule_search_locations[0])


def skip_python_api() -> None:
    """Let TensorFlow's submodules be imported without running its `__init__` files."""
    if "tensorflow" in sys.modules:
        return
    folder = tensorflow_folder()
    for name, path in (("tensorflow", folder), ("tensorflow.python", folder / "python")):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(path)]
    try:
        import_module("tensorflow.python.pywrap_tensorflow")
    except Exception as error:
        raise NativeConverterMissingError from error


def convert_natively(folder: Path, tags: Sequence[str], keys: Sequence[str]) -> bytes:
    """TensorFlow ops that TFLite lacks come out as Flex ops, for the caller to name."""
    try:
        model_flags = import_module(f"{_LITE}.model_flags_pb2").ModelFlags(
            saved_model_dir=str(folder),
            saved_model_version=1,
            saved_model_tags=tags,
            saved_model_exported_names=keys,
        )
        flags = import_module(f"{_LITE}.converter_flags_pb2").ConverterFlags(
            inference_type="FLOAT",
            inference_input_type="FLOAT",
            enable_select_tf_ops=True,
            allow_all_select_tf_ops=True,
            guarantee_all_funcs_one_use=True,
            enable_composite_direct_lowering=True,
            canonicalizing_inf_as_min_max_float=True,
        )
        convert = import_module(f"{_LITE}.python._pywrap_converter_api").Convert
        functions = import_module(_FUNCTIONS).PyFunctionLibrary()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise NativeConverterMissingError from error
    arguments = model_flags.SerializeToString(), flags.SerializeToString(), None, False, None
    try:
        return bytes(convert(*arguments, functions))
    except TypeError as error:
        raise NativeConverterMissingError from error


def convert_publicly(folder: Path, tags: Sequence[str], keys: Sequence[str]) -> bytes:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), list(keys), set(tags))
    converter.allow_custom_ops = True
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    return bytes(converter.convert())
