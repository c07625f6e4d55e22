"""What can be read from a cubin, which is an ELF file, without a GPU."""

import struct

_SECTION, _SYMBOL_BYTES = struct.Struct("<I20xQQ24x"), 24
_HAS_PAYLOAD, _REGISTER_COUNT = 4, 0x2F


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _sections(cubin: bytes) -> dict[str, bytes]:
    start, count, names = struct.unpack_from("<Q12xHH", cubin, 40)
    headers = _SECTION.iter_unpack(cubin[start : start + count * _SECTION.size])
    found = [(name, cubin[offset : offset + size]) for name, offset, size in headers]
    return {_string(found[names][1], name): content for name, content in found}


def registers(cubin: bytes, kernel: str) -> int:
    """The registers of each thread of `kernel`."""
    sections = _sections(cubin)
    records, at = sections[".nv.info"], 0
    while at < len(records):
        form, attribute, size = struct.unpack_from("<BBH", records, at)
        if attribute == _REGISTER_COUNT:
            symbol, count = struct.unpack_from("<II", records, at + 4)
            (name,) = struct.unpack_from("<I", sections[".symtab"], symbol * _SYMBOL_BYTES)
            if _string(sections[".strtab"], name) == kernel:
                return int(count)
        at += 4 + size * (form == _HAS_PAYLOAD)
    raise RuntimeError(f"the cubin of {kernel} does not give its registers")
