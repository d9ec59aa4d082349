"""The functions beside libm's that LLVM's output may call, as IR. An object file has its own, so it needs no others."""

from safegym.codegen.targets import Target

_LOOP = """
{name}:
  %{name}.at = phi {size} [{first}, %{entry}], [%{name}.next, %{name}.body]
  %{name}.left = sub {size} %count, %{name}.at
  %{name}.goes = icmp uge {size} %{name}.left, {step}
  br i1 %{name}.goes, label %{name}.body, label %{exit}
{name}.body:
  %{name}.next = add {size} %{name}.at, {step}
  %{name}.back = sub {size} %count, %{name}.next
  %{name}.offset = add {size} %{name}.{way}, 0
  %{name}.to = getelementptr i8, ptr %target, {size} %{name}.offset
  {value}
  store {item} %{name}.value, ptr %{name}.to, align 1
  br label %{name}
"""
_READ = """%{name}.from = getelementptr i8, ptr %source, {size} %{name}.offset
  %{name}.value = load {item}, ptr %{name}.from, align 1"""
_REPEAT = "%{name}.value = bitcast <{step} x i8> %{name}.bytes to {item}"

_LEVEL = """
define i64 @processor_level() nounwind "target-features"="+xsave" {
  %top = call {i32, i32, i32, i32} @cpuid(i32 0)
  %leaves = extractvalue {i32, i32, i32, i32} %top, 0
  %has_leaf = icmp uge i32 %leaves, 7
  %basic = call {i32, i32, i32, i32} @cpuid(i32 1)
  %basic_flags = extractvalue {i32, i32, i32, i32} %basic, 2
  ; SSE3 to 4.2, FMA, CMPXCHG16B, MOVBE, POPCNT, XSAVE, OSXSAVE, AVX and F16C.
  %has_basic = call i1 @has(i32 %basic_flags, i32 u0x3CD83201)
  %may_ask = and i1 %has_leaf, %has_basic
  br i1 %may_ask, label %ask, label %first
ask:
  %extended = call {i32, i32, i32, i32} @cpuid(i32 7)
  %flags = extractvalue {i32, i32, i32, i32} %extended, 1
  %state = call i64 @llvm.x86.xgetbv(i32 0)
  %saved = trunc i64 %state to i32
  ; BMI1, AVX2 and BMI2; then AVX-512 F, DQ, CD, BW and VL. The system must save their registers too.
  %has_v3 = call i1 @has(i32 %flags, i32 u0x128)
  %saves_v3 = call i1 @has(i32 %saved, i32 u0x6)
  %has_v4 = call i1 @has(i32 %flags, i32 u0xD0030000)
  %saves_v4 = call i1 @has(i32 %saved, i32 u0xE0)
  %is_v3 = and i1 %has_v3, %saves_v3
  %is_v4 = and i1 %has_v4, %saves_v4
  %later = select i1 %is_v4, i64 2, i64 1
  %level = select i1 %is_v3, i64 %later, i64 0
  ret i64 %level
first:
  ret i64 0
}
define internal i1 @has(i32 %flags, i32 %wanted) nounwind {
  %found = and i32 %flags, %wanted
  %all = icmp eq i32 %found, %wanted
  ret i1 %all
}
declare i64 @llvm.x86.xgetbv(i32)
"""
_CPUID = r"""
define internal x86_64_sysvcc void @ask(i32 %leaf, ptr %answers) naked nounwind
  prologue [20 x i8] c"\53\89\F8\31\C9\0F\A2\89\06\89\5E\04\89\4E\08\89\56\0C\5B\C3" {
  unreachable
}
define internal {i32, i32, i32, i32} @cpuid(i32 %leaf) nounwind {
  %answers = alloca {i32, i32, i32, i32}
  call x86_64_sysvcc void @ask(i32 %leaf, ptr %answers)
  %all = load {i32, i32, i32, i32}, ptr %answers
  ret {i32, i32, i32, i32} %all
}
"""
"""In bytes, since llvmlite assembles only for its own machine. They are: push rbx; mov eax, edi; xor ecx, ecx; cpuid;
mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx; mov [rsi+12], edx; pop rbx; ret."""

_ARM_MEMORY = """
define arm_aapcscc void @__aeabi_memmoveALIGNED(ptr %target, ptr %source, i32 %count) nounwind {
  tail call ptr @memmove(ptr %target, ptr %source, i32 %count) nobuiltin
  ret void
}
define arm_aapcscc void @__aeabi_memcpyALIGNED(ptr %target, ptr %source, i32 %count) nounwind {
  tail call ptr @memmove(ptr %target, ptr %source, i32 %count) nobuiltin
  ret void
}
define arm_aapcscc void @__aeabi_memsetALIGNED(ptr %target, i32 %count, i32 %value) nounwind {
  tail call ptr @memset(ptr %target, i32 %value, i32 %count) nobuiltin
  ret void
}
define arm_aapcscc void @__aeabi_memclrALIGNED(ptr %target, i32 %count) nounwind {
  tail call ptr @memset(ptr %target, i32 0, i32 %count) nobuiltin
  ret void
}
"""
_ARM_CONVERSIONS = """
define arm_aapcscc double @__aeabi_{name}(i64 %number) nounwind {{
  %shifted = lshr i64 %number, 32
  %high = trunc i64 %shifted to i32
  %low = trunc i64 %number to i32
  %many = {sign}itofp i32 %high to double
  %few = uitofp i32 %low to double
  %sum = call double @llvm.fma.f64(double %many, double 4294967296.0, double %few)
  ret double %sum
}}
"""
_ARM_INTEGERS = """
define arm_aapcscc i64 @__aeabi_d2lz(double %number) nounwind {
  %size = call double @llvm.fabs.f64(double %number)
  %scaled = fdiv double %size, 4294967296.0
  %high = fptoui double %scaled to i32
  %many = uitofp i32 %high to double
  %few = call double @llvm.fma.f64(double %many, double -4294967296.0, double %size)
  %low = fptoui double %few to i32
  %wide_high = zext i32 %high to i64
  %wide_low = zext i32 %low to i64
  %shifted = shl i64 %wide_high, 32
  %whole = or i64 %shifted, %wide_low
  %negated = sub i64 0, %whole
  %is_negative = fcmp olt double %number, 0.0
  %result = select i1 %is_negative, i64 %negated, i64 %whole
  ret i64 %result
}
define arm_aapcscc {i64, i64} @__aeabi_uldivmod(i64 %a, i64 %b) nounwind {
entry:
  %both = or i64 %a, %b
  %is_short = icmp ult i64 %both, 4294967296
  br i1 %is_short, label %short, label %long
short:
  %short_a = trunc i64 %a to i32
  %short_b = trunc i64 %b to i32
  %short_quotient = udiv i32 %short_a, %short_b
  %widened = zext i32 %short_quotient to i64
  br label %done
long:
  %bit = phi i64 [63, %entry], [%next_bit, %long]
  %found = phi i64 [0, %entry], [%next_found, %long]
  %left = phi i64 [%a, %entry], [%next_left, %long]
  %top = lshr i64 %left, %bit
  %fits = icmp uge i64 %top, %b
  %digit = zext i1 %fits to i64
  %share = shl i64 %digit, %bit
  %taken = mul i64 %share, %b
  %next_found = or i64 %found, %share
  %next_left = sub i64 %left, %taken
  %next_bit = sub i64 %bit, 1
  %is_last = icmp eq i64 %bit, 0
  br i1 %is_last, label %done, label %long
done:
  %quotient = phi i64 [%widened, %short], [%next_found, %long]
  %result = call {i64, i64} @with_remainder(i64 %a, i64 %b, i64 %quotient)
  ret {i64, i64} %result
}
define arm_aapcscc {i64, i64} @__aeabi_ldivmod(i64 %a, i64 %b) nounwind {
  %size_a = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %size_b = call i64 @llvm.abs.i64(i64 %b, i1 false)
  %unsigned = call arm_aapcscc {i64, i64} @__aeabi_uldivmod(i64 %size_a, i64 %size_b)
  %size = extractvalue {i64, i64} %unsigned, 0
  %negated = sub i64 0, %size
  %signs = xor i64 %a, %b
  %is_negative = icmp slt i64 %signs, 0
  %quotient = select i1 %is_negative, i64 %negated, i64 %size
  %result = call {i64, i64} @with_remainder(i64 %a, i64 %b, i64 %quotient)
  ret {i64, i64} %result
}
define internal {i64, i64} @with_remainder(i64 %a, i64 %b, i64 %quotient) nounwind {
  %taken = mul i64 %quotient, %b
  %remainder = sub i64 %a, %taken
  %first = insertvalue {i64, i64} poison, i64 %quotient, 0
  %both = insertvalue {i64, i64} %first, i64 %remainder, 1
  ret {i64, i64} %both
}
""" + "".join(_ARM_CONVERSIONS.format(name=name, sign=sign) for name, sign in (("l2d", "s"), ("ul2d", "u")))
"""What Arm's run-time ABI asks for 64-bit integers on a 32-bit processor."""


def _sweep(size: str, word: int, name: str, way: str, value: str) -> str:
    """Blocks that go through `count` bytes of the target: whole words, and then the rest."""
    loops = (
        {"name": name, "entry": "entry", "first": 0, "step": word, "item": size, "exit": f"{name}.rest"},
        {"name": f"{name}.rest", "entry": name, "first": f"%{name}.at", "step": 1, "item": "i8", "exit": "done"},
    )
    return "".join(_LOOP.format(size=size, way=way, value=value.format(size=size, **one), **one) for one in loops)


def source(target: Target) -> str:
    word, size = target.pointer_size, f"i{8 * target.pointer_size}"
    text = f"""
define ptr @memmove(ptr %target, ptr %source, {size} %count) nounwind {{
entry:
  %is_ahead = icmp ugt ptr %target, %source
  br i1 %is_ahead, label %down, label %up
{_sweep(size, word, "up", "at", _READ)}
{_sweep(size, word, "down", "back", _READ)}
done:
  ret ptr %target
}}
define ptr @memcpy(ptr %target, ptr %source, {size} %count) nounwind {{
  %same = tail call ptr @memmove(ptr %target, ptr %source, {size} %count) nobuiltin
  ret ptr %same
}}
define ptr @memset(ptr %target, i32 %value, {size} %count) nounwind {{
entry:
  %byte = trunc i32 %value to i8
  %fill.rest.bytes = bitcast i8 %byte to <1 x i8>
  %fill.bytes = shufflevector <1 x i8> %fill.rest.bytes, <1 x i8> poison, <{word} x i32> zeroinitializer
  br label %fill
{_sweep(size, word, "fill", "at", _REPEAT)}
done:
  ret ptr %target
}}
"""
    if target.is_microcontroller:
        text += _ARM_INTEGERS + "".join(_ARM_MEMORY.replace("ALIGNED", suffix) for suffix in ("", "4", "8"))
    return text + (_LEVEL + _CPUID) * (len(target.cpus) > 1)
