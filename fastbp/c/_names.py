"""The names that an exported function cannot have."""

import re

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t
while xor xor_eq
"""
"""Those of C++ too, since it may include the header."""

_MATH_FUNCTIONS = """
a?(cos|sin|tan)h? atan2 cbrt ceil copysign drem erfc? exp(2|10|m1)? fabs fdim finite floor fma fmax
fmin fmod frexp [lt]?gamma hypot ilogb isinf isnan [jy][01n] ldexp log(2|10|1p|b)? modf nan
l{0,2}(rint|round) nearbyint next(after|toward) pow remainder remquo scalb(l?n)? significand sincos
sqrt trunc
"""
"""Patterns. Each function also has a form for float and one for long double."""

_OTHERS = r"""
(FP|M|MATH)_[A-Z0-9_]+ HUGE_VAL[FL]? INFINITY NAN (float|double)_t fpclassify math_errhandling
signgam is(finite|normal|unordered|(less|greater)(equal)?|lessgreater) l{0,2}abs mem(cpy|move|set)
signbit main linux unix std NULL
"""
"""The rest of math.h, the functions that a compiler may call unasked, and its own names."""

_TAKEN = re.compile(
    "|".join(
        [*_KEYWORDS.split(), *_OTHERS.split(), *(f"{f}[fl]?" for f in _MATH_FUNCTIONS.split())]
    )
)


def refuse_unusable(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(f"name must be a C identifier that starts with a letter, got {name!r}")
    if _TAKEN.fullmatch(name):
        raise ValueError(f"name must not be one that C, C++ or math.h has taken, got {name!r}")
