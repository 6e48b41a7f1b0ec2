"""JSON that is safe inside a script element."""

import msgspec

_encode = msgspec.json.Encoder().encode


def script_json(value: object) -> bytes:
    """Without a `<`, text can neither close the element nor open a comment in it."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        data = _encode(_encodable(msgspec.to_builtins(value)))
    return data.replace(b"<", b"\\u003c")


def _encodable(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return value
