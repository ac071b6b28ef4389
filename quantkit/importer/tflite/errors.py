"""Why a .tflite file cannot be read. The reader adds the file's name."""


class CorruptFileError(ValueError):
    """The file contradicts itself."""


class UnsupportedFeatureError(ValueError):
    """The file is sound, but writing it back would lose something."""
