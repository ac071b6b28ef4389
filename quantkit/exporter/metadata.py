"""What a file carries besides its graphs: metadata entries and a trailing zip of labels."""

import struct

# Entries that describe one file's tensors, op order, precision or layout.
_STALE = frozenset(
    {
        "CONVERSION_METADATA",
        "OfflineMemoryAllocation",
        "buffer_location",
        "debug_metadata",
        "min_runtime_version",
        "model_control_dependencies",
        "reduced_precision_support",
    }
)
_ZIP_END = b"PK\x05\x06"
_ZIP_ENTRY = struct.Struct("<28x3H8xI")


def fresh_metadata(entries: dict[str, bytes], runtime: str, appended: bool) -> dict[str, bytes]:
    """The user's entries, and those that describe the file being written."""
    fresh = {name: value for name, value in entries.items() if name not in _STALE}
    fresh["min_runtime_version"] = runtime.encode().ljust(16, b"\0")
    if appended:
        # Tells LiteRT that the flatbuffer is only the start of the file.
        fresh["buffer_location"] = b"outside flatbuffers"
    return fresh


def zip_at(archive: bytes, start: int) -> bytes:
    """A zip whose offsets count from `start` bytes before it, as Android's reader requires."""
    end = archive.rfind(_ZIP_END)
    if end < 0 or start + len(archive) >= 1 << 32 or b"PK\x06\x07" in archive[end - 20 : end]:
        # Offsets of 32 bits cannot say it, or it is a zip64. Most readers do without.
        return archive
    size, recorded = struct.unpack_from("<II", archive, end + 12)
    moved, position = bytearray(archive), end - size
    shift = start + position - recorded
    struct.pack_into("<I", moved, end + 16, recorded + shift)
    while position < end:
        *lengths, offset = _ZIP_ENTRY.unpack_from(archive, position)
        struct.pack_into("<I", moved, position + _ZIP_ENTRY.size - 4, offset + shift)
        position += _ZIP_ENTRY.size + sum(lengths)
    return bytes(moved)
