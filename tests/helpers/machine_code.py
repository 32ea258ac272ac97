"""The loads and stores in LLVM's assembly for x86 and AArch64, each with its width."""

import re
from typing import NamedTuple


class Move(NamedTuple):
    instruction: str
    is_store: bool
    nbytes: int  # of all that it moves, or of one element if it is masked
    is_masked: bool = False


_BYTES = {"b": 1, "w": 2, "d": 4, "l": 4, "q": 8, "ph": 2, "ps": 4, "pd": 8}
_BYTES |= {"sh": 2, "ss": 4, "sd": 8, "hp": 8, "lp": 8, "8": 1, "16": 2, "32": 4, "64": 8}
_X86_REGISTER_BYTES = {"x": 16, "y": 32, "z": 64}
_ARM_BYTES = {"b": 1, "h": 2, "s": 4, "w": 4, "d": 8, "x": 8, "q": 16}

# In each pattern, the group that matches names the size of an element in memory.
_X86_MASKED = re.compile(
    r"vmovdq[ua](\d+)|v(?:mask)?mov[ua]?(p[sd])|vpmaskmov([dq])|vpmov(?:u?s)?[wdq]([bwd])"
    r"|vcvtps2(ph)|vp?(?:gather|scatter)[dq](p[sd]|[dq])|vpbroadcast([bwdq])"
)
_X86_SCALAR = re.compile(
    r"mov([bwlq])|mov[sz]([bwl])[wlq]|v?mov(s[hsd]|[wdq])|v?p(?:insr|extr|broadcast)([bwdq])"
    r"|v?(?:insert|extract)(ps)|vbroadcast(s[sd])|vcvt(s[hsd])2s[hsd]|cmp([bwlq])"
    r"|v?mov([hl]p)[sd]"
)
_X86_RESIZING = re.compile(r"v?pmov[sz]x([bwd])([wdq])|vcvt(p[hs])2(p[hs])")


def functions_in(assembly):
    """The instructions of each function, by its name."""
    functions = re.findall(r"^_?([a-z][\w.]*):.*?\n(.*?)^\.?Lfunc_end", assembly, re.M | re.S)
    return {name: re.findall(r"^\t([a-z].*)", body, re.M) for name, body in functions}


def moves_in(instructions, cpu):
    """Find the accesses to memory other than the stack and the constants."""
    read = _x86_move if cpu.is_x86 else _arm_move
    return list(filter(None, map(read, instructions)))


def _x86_move(instruction):
    text = instruction.partition("#")[0].strip()
    mnemonic, _, operands = text.partition("\t")
    if "(" not in operands or re.search(r"\(%r(ip|sp|bp)", operands) or mnemonic.startswith("lea"):
        return None
    is_store = bool(re.search(r"\)( \{%k\d\})?$", operands)) and not mnemonic.startswith("cmp")
    is_masked = "{%k" in operands or re.search("maskmov|gather", mnemonic) is not None
    if found := (_X86_MASKED if is_masked else _X86_SCALAR).fullmatch(mnemonic):
        return Move(text, is_store, _BYTES[found[found.lastindex]], is_masked)
    widths = (_X86_REGISTER_BYTES[letter] for letter in re.findall(r"%([xyz])mm", operands))
    nbytes = max(widths, default=8)
    if found := _X86_RESIZING.fullmatch(mnemonic):
        narrow, wide = sorted(_BYTES[size] for size in found.groups() if size)
        nbytes = nbytes * narrow // wide
    # Any other instruction counts as moving its widest register, so a check errs towards failing.
    return Move(text, is_store, nbytes)


def _arm_move(instruction):
    text = instruction.partition("//")[0].strip()
    mnemonic, _, operands = text.partition("\t")
    if not mnemonic.startswith(("ld", "st")) or re.search(r"\[(sp|x29)|:lo12:", operands):
        return None
    is_store, registers = mnemonic.startswith("st"), operands.rpartition(", [")[0]
    if found := re.fullmatch(r"(?:ld|st)1s?([bhwd])", mnemonic):  # SVE
        return Move(text, is_store, _ARM_BYTES[found[1]], is_masked=True)
    if found := re.fullmatch(r"(?:ld|st)u?rs?([bhw])", mnemonic):
        return Move(text, is_store, _ARM_BYTES[found[1]])
    if registers.startswith("{"):  # NEON: one lane of each register, or all its lanes
        lists = re.findall(r"\.(\d*)([bhsd])", registers)
        is_one = mnemonic.endswith("r")
        sizes = (_ARM_BYTES[kind] * (1 if is_one else int(count or 1)) for count, kind in lists)
        return Move(text, is_store, sum(sizes))
    return Move(text, is_store, sum(_ARM_BYTES[name[0]] for name in registers.split(", ")))
