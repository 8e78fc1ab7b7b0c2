"""Turns the user's words, such as the names of files and layers, into safe C identifiers and comments.

The user's words reach an exported file only through these functions, so they can neither break it nor become code.
"""

from __future__ import annotations

import re
import unicodedata

from minigrad.compiler.c_text import identifier

# The words that C or C++ reserves.
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long main mutable namespace new
noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq"""
# Regular expressions for the functions of <math.h> and <complex.h>. Each name also exists with the suffixes f and l.
_MATH = """a?(cos|sin|tan)h? atan2 cbrt ceil copysign drem erfc? exp(2|10|m1)? fabs fdim finite floor fma fmax fmin fmod
frexp [lt]?gamma hypot i?logb is(inf|nan) [jy][01n] ldexp l?l?(rint|round) log(2|10|1p)? modf nan nearbyint
next(after|toward|up|down) pow remainder remquo roundeven scalbl?n scalb significand sincos sqrt trunc c(abs|arg|imag)
conj cproj creal ca?(cos|sin|tan)h? c(exp|log|pow|sqrt) [fd](add|sub|mul|div|sqrt|fma) canonicalize u?fromfpx?"""
# Regular expressions for other names in the C library. An exported function with such a name would clash with the
# library's own, or silently take its place.
_LIBRARY = r"""abort l?l?abs accept access alarm alloca asctime assert atexit ato(f|i|l|ll) basename bcmp bcopy bind brk
bsearch bzero [cm]alloc chdir clock close complex connect ctime daemon l?l?div dup environ errno exec[lv][ep]? exit
f(close|eof|error|flush|open|read|seek|tell|write|printf|scanf|get[cs]|put[cs]) ffsl?l? fork fpclassify free
(get|put)(c|s|char|env|line) gettext gmtime i386 r?index ioctl is(alnum|alpha|ascii|blank|cntrl|digit|finite|graph)
is(greater|less)(equal)? is(lessgreater|lower|normal|print|punct|space|unordered|upper|xdigit) kill link linux listen
localtime longjmp math_errhandling mem(chr|cmp|cpy|ccpy|move|set|mem|pcpy) mkdir mktime mmap nice offsetof open pause
perror pipe poll v?(s|sn)?(printf|scanf) qsort raise s?rand(om)? read realloc recv remove rename rewind select send
setjmp shutdown signal signbit signgam sleep socket stat std(in|out|err) st[rp]n?(casecmp|cat|cmp|cpy|dup|len)
str(r?chr|coll|c?spn|error|ftime|pbrk|sep|str|to(d|f|k|l|ll|ul|ull)|xfrm) sync system time times to(lower|upper) u?int
ulong unix unlink ushort wait write EOF I INFINITY NAN NULL WIN32 HUGE_VAL[FL]?
(M|FP|MATH|SIZE|U?INT\w*)_[A-Z\d_]+ \w+_t"""
_TAKEN = re.compile("|".join([*_KEYWORDS.split(), *_LIBRARY.split(), *(f"{name}[fl]?" for name in _MATH.split())]))


def in_ascii(text: str) -> str:
    """Return the text with its accents removed. Any other character outside ASCII becomes `?`."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(letters).encode("ascii", "replace").decode()


def function_name(stem: str) -> str:
    """Return the name for the exported function: the stem of the file's name, altered if C or C++ would not allow it.

    The result never starts with `mg_`, since all the other names in the file do.
    """
    name = re.sub(r"[^A-Za-z0-9]+", "_", in_ascii(stem)).strip("_")
    if not name or name[0].isdigit() or name.lower().startswith("mg_"):
        return f"model_{name}".strip("_")
    return f"{name}_model" if _TAKEN.fullmatch(name) else name


def distinct(prefix: str, text: str, taken: set[str]) -> str:
    """Return an identifier made from `prefix` and `text` that is not in `taken`, and add it to `taken`."""
    name = stem = f"{prefix}_{identifier(in_ascii(text)).strip('_')}".strip("_")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def in_comment(text: str) -> str:
    """Return the text on one line, with nothing in it that could end a C comment, start one, or be a trigraph."""
    text = re.sub(r"[^ -~]+|\\", " ", in_ascii(text))
    text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", text)  # a space splits `*/` and `/*`
    return re.sub(r"\?+", "?", text)  # every trigraph starts with `??`
