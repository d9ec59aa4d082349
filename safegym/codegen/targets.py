"""The processors that an object file can be for."""

import functools
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from llvmlite import binding

_SHORT_NAMES = {
    "x86-64": "x86_64-unknown-linux-gnu",
    "aarch64": "aarch64-unknown-linux-gnu",
    "cortex-m7": "thumbv7em-none-eabihf",
}
_SPELLINGS = {"x86_64": "x86-64", "amd64": "x86-64", "arm64": "aarch64"}
_SYSTEMS = r"(-(unknown|pc|none))?-linux(-(gnu|musl))?|-apple-(darwin|macosx?)[\d.]*|-(pc|w64)-windows-(msvc|gnu)"
_TRIPLES = {
    "x86-64": rf"x86_64({_SYSTEMS})",
    "aarch64": rf"(aarch64|arm64)({_SYSTEMS})",
    "cortex-m7": r"thumbv7em(-unknown)?-none-eabihf",
}
_CPUS = {"x86-64": ("x86-64", "x86-64-v3", "x86-64-v4"), "aarch64": ("generic",), "cortex-m7": ("cortex-m7",)}
"""The first x86-64 has no fused multiply-add and narrow vectors, so later ones get code of their own."""
_EXAMPLES = {"x86-64": "x86-64-v3 or znver4", "aarch64": "cortex-a72 or neoverse-n1", "cortex-m7": "cortex-m7"}
_PROBE = """import sys; from llvmlite import binding as b
b.initialize_all_targets(); b.initialize_all_asmprinters()
machine = b.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2])
machine.emit_object(b.parse_assembly("define void @f() { ret void }"))"""


@dataclass(frozen=True)
class Target:
    family: str
    triple: str
    cpus: tuple[str, ...]
    """The object has code for each, and runs the last that the processor can."""
    features: str = ""

    @property
    def is_microcontroller(self) -> bool:
        return self.family == "cortex-m7"

    @property
    def pointer_size(self) -> int:
        return 4 if self.is_microcontroller else 8

    @property
    def compiler(self) -> str:
        """The usual command that links for it on this machine."""
        if self.is_microcontroller:
            return (
                "arm-none-eabi-gcc -mcpu=cortex-m7 -mfpu=fpv5-d16 -mfloat-abi=hard --specs=rdimon.specs -z noexecstack"
            )
        is_foreign = self.family != _family(binding.get_process_triple()) and self.triple.endswith("linux-gnu")
        return f"{self.triple.split('-')[0]}-linux-gnu-gcc" if is_foreign else "cc"

    @functools.cached_property
    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        # Without a loader, constants that hold addresses can stay in flash only if those are fixed.
        relocation = "static" if self.is_microcontroller else "pic"
        return binding.Target.from_triple(self.triple).create_target_machine(
            self.cpus[0], self.features, opt=3, reloc=relocation, codemodel="small"
        )


def host_cpu() -> str:
    return str(binding.get_host_cpu_name())


def _family(triple: str) -> str | None:
    return next((family for family, pattern in _TRIPLES.items() if re.fullmatch(pattern, triple)), None)


def _is_known(triple: str, cpu: str) -> bool:
    """Asked in another process, since LLVM answers with a warning or by ending the program."""
    if not re.fullmatch(r"[a-z][\w.-]*", cpu):
        return False
    child = subprocess.run([sys.executable, "-P", "-c", _PROBE, triple, cpu], capture_output=True)
    return not child.returncode and b"processor" not in child.stderr


def resolve(name: str | None = None, cpu: str | None = None) -> Target:
    """A short name or a triple, by default this machine's; and a CPU's name in LLVM, or "native"."""
    host = binding.get_process_triple()
    given = host if name is None else str(name).lower()
    triple = _SHORT_NAMES.get(_SPELLINGS.get(given, given), given)
    if (family := _family(triple)) is None:
        raise ValueError(
            f"unknown target {given!r}; choose from {', '.join(_SHORT_NAMES)}, or their triples, such as "
            f"{', '.join(_SHORT_NAMES.values())}"
        )
    # LLVM reads a triple by position.
    triple = re.sub(r"^(\w+)-(linux|none-eabihf)", r"\1-unknown-\2", triple)
    if cpu is None:
        return Target(family, triple, _CPUS[family])
    if cpu == "native":
        if family != _family(host):
            raise ValueError(f"the cpu 'native' is this machine's, which is not {family}")
        return Target(family, triple, (host_cpu(),), binding.get_host_cpu_features().flatten())
    if not _is_known(triple, cpu) or (family == "cortex-m7" and cpu != family):
        raise ValueError(f"unknown cpu {cpu!r} for {family}; give its name in LLVM, such as {_EXAMPLES[family]}")
    return Target(family, triple, (cpu,))
