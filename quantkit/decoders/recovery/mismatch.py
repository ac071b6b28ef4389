"""Where a file departs from the decoders that we build."""


class MismatchError(Exception):
    """Its text is a clause. `recover_decoder` adds the file's name, and what to try."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise MismatchError(otherwise)
