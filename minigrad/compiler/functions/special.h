/* Special functions that the C library lacks. Both use the same method as their NumPy versions in ops/special.py. */

/* The inverse of erf: Winitzki's estimate, refined by three steps of Halley's method.
   The long number is sqrt(pi) / 2. */
MG_FUNCTION double mg_erfinv(double y) {
    const double size = fabs(y), logarithm = log1p(-size * size), middle = 4.33 + logarithm / 2;
    double x = sqrt(sqrt(middle * middle - logarithm / 0.147) - middle);
    for (int i = 0; i < 3 && size != 1; i++) {
        const double step = (size < 0.5 ? erf(x) - size : 1 - size - erfc(x)) * 0.886226925452758 * exp(x * x);
        x -= step / (1 + x * step);
    }
    return copysign(x, y);
}

/* The derivative of this order of the digamma function, for x >= 0. It is a multiple of the sum of
   (x + k)^-(order + 1) over all k >= 0. Ten terms are added up, and the Euler-Maclaurin series gives the rest: half
   of the term for k = 10, an integral from there on, and seven corrections with Bernoulli numbers. */
MG_FUNCTION double mg_polygamma_series(double x, int order) {
    const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    double total = 0, inverse, power, factor = (order + 1) / 2.;
    for (int k = 0; k <= 10; k++) {
        inverse = 1 / (k ? x + k : x), power = 1; /* adding 0 would lose the sign of -0 */
        for (int i = 0; i < order; i++) power *= inverse;
        total += k < 10 ? power * inverse : power * inverse / 2;
    }
    total += order ? power / order : -log(x + 10);
    for (int j = 1; j <= 7; j++) {
        power *= inverse * inverse;
        total += bernoulli[j - 1] * factor * power;
        factor *= (order + 2. * j) * (order + 2 * j + 1) / ((2 * j + 1) * (2 * j + 2));
    }
    for (int i = 1; i <= order; i++) total *= -i;
    return -total;
}

/* The same for any x. By the reflection formula, the values at x and at 1 - x differ by a derivative of pi cot(pi x).
   That term repeats with a period of 1, so it can be found from the two values for the fractional part of x. */
MG_FUNCTION double mg_polygamma(double x, int order) {
    if (!(x < 0)) return mg_polygamma_series(x, order);
    const double sign = order % 2 ? -1 : 1;
    const double periodic = mg_polygamma_series(x - floor(x), order) - sign * mg_polygamma_series(ceil(x) - x, order);
    return sign * mg_polygamma_series(1 - x, order) + periodic;
}
