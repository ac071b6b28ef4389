"""Write the ops that TFLite leaves to TensorFlow (Flex ops), or cannot run, with builtin ones.

Importing a module of translators adds its ops to the table.
"""

from quantkit.importer.flex import (  # noqa: F401
    complex_numbers,
    detection,
    fake_quant,
    fourier,
    functions,
    images,
    resize,
)
from quantkit.importer.flex.rewrite import needs_translation, translate_flex_ops

__all__ = ["needs_translation", "translate_flex_ops"]
