"""A compiled scanner of LIBSVM's text, which rounds each number exactly as `float` does."""

import numpy as np
from numpy.typing import NDArray

from widemargin.runtime.arrays import Indices, Vector
from widemargin.runtime.jit import jit_inline_no_refcount, jit_no_refcount

type Bytes = NDArray[np.uint8]

EMPTY_LINE, COMMENT_LINE = -1, -2
TAB, NEWLINE, SPACE, HASH, PLUS, MINUS, POINT, ZERO, NINE, COLON = b"\t\n #+-.09:"
UPPER_E, LOWER_E = b"Ee"
# Clinger's fast path: a significand and a power of ten up to these are exact in float64, so their
# product or quotient is correctly rounded.
MAX_EXACT_SIGNIFICAND = 2**53
EXACT_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])


def scan_text(text: str, leading_count: int) -> tuple[Vector, Indices]:
    """Scan lines of `leading_count` numbers and `index:value` pairs, up to the first malformed one.

    `text` must end in a newline. Returns all the numbers, concatenated, and each line's count of
    pairs, which is `EMPTY_LINE` or `COMMENT_LINE` for a line without numbers.
    """
    codes = np.frombuffer(text.encode(), np.uint8)
    numbers = np.empty(len(codes) // 2 + 1)
    pair_counts = np.empty(len(codes), np.intp)
    deferred = np.empty_like(codes)
    line_count, number_count, deferred_size = _scan_lines(
        codes, leading_count, numbers, pair_counts, deferred
    )
    numbers = numbers[:number_count]
    if deferred_size:
        numbers[np.isnan(numbers)] = np.fromstring(deferred[:deferred_size].tobytes(), sep=" ")
    return numbers, pair_counts[:line_count]


@jit_no_refcount
def _scan_lines(
    text: Bytes, leading_count: int, numbers: Vector, pair_counts: Indices, deferred: Bytes
) -> tuple[int, int, int]:
    """Fill the output arrays, and return the used lengths of `pair_counts`, `numbers`, `deferred`.

    A number outside the fast path is stored as NaN, and its text is copied to `deferred`. Only the
    outer loop passes a newline, so no index can exceed the length of `text`.
    """
    position = line_count = number_count = deferred_size = 0
    while position < len(text):
        position = _skip_blanks(text, position)
        token_count = 0
        deferred_end = deferred_size
        while text[position] != NEWLINE and text[position] != HASH:
            is_index = token_count >= leading_count and (token_count - leading_count) % 2 == 0
            value, end, is_integer = _scan_number(text, position)
            if is_index:
                is_terminated = is_integer and text[end] == COLON
            else:
                is_terminated = text[end] in (SPACE, TAB, NEWLINE, HASH)
            if end == position or not is_terminated:
                return line_count, number_count, deferred_size
            if np.isnan(value):
                for k in range(end - position):
                    deferred[deferred_end + k] = text[position + k]
                deferred[deferred_end + end - position] = SPACE
                deferred_end += end - position + 1
            numbers[number_count + token_count] = value
            token_count += 1
            position = _skip_blanks(text, end + is_index)
        if token_count == 0:
            pair_counts[line_count] = COMMENT_LINE if text[position] == HASH else EMPTY_LINE
        elif token_count < leading_count or (token_count - leading_count) % 2:
            break
        else:
            pair_counts[line_count] = (token_count - leading_count) // 2
        while text[position] != NEWLINE:
            position += 1
        position += 1
        line_count += 1
        number_count += token_count
        deferred_size = deferred_end
    return line_count, number_count, deferred_size


@jit_inline_no_refcount
def _skip_blanks(text: Bytes, position: int) -> int:
    while text[position] == SPACE or text[position] == TAB:
        position += 1
    return position


@jit_inline_no_refcount
def _scan_digits(text: Bytes, position: int, value: int | np.int64) -> tuple[int, int]:
    """Append digits to `value`, saturating at `MAX_EXACT_SIGNIFICAND`. Also return their end."""
    while ZERO <= text[position] <= NINE:
        value = min(10 * int(value) + int(text[position]) - ZERO, MAX_EXACT_SIGNIFICAND)
        position += 1
    return int(value), position


@jit_inline_no_refcount
def _scan_number(text: Bytes, start: int) -> tuple[float, int, bool]:
    """Return the value, its end (`start` if there is no number), and whether it can be an index."""
    sign = -1.0 if text[start] == MINUS else 1.0
    digits_start = start + (text[start] == MINUS or text[start] == PLUS)
    significand, integer_end = _scan_digits(text, digits_start, np.int64(0))
    end = integer_end
    power = 0
    if text[end] == POINT:
        significand, end = _scan_digits(text, end + 1, significand)
        power = integer_end + 1 - end
    if integer_end == digits_start and power == 0:
        return 0.0, start, False
    if text[end] == LOWER_E or text[end] == UPPER_E:
        is_negative = text[end + 1] == MINUS
        digits_start = end + 1 + (is_negative or text[end + 1] == PLUS)
        exponent, end = _scan_digits(text, digits_start, np.int64(0))
        if end == digits_start:
            return 0.0, start, False
        power += -exponent if is_negative else exponent
    is_integer = end == integer_end and sign > 0
    if significand == MAX_EXACT_SIGNIFICAND or abs(power) >= len(EXACT_POWERS_OF_TEN):
        return np.nan, end, is_integer
    scale = EXACT_POWERS_OF_TEN[abs(power)]
    return sign * (significand * scale if power >= 0 else significand / scale), end, is_integer
