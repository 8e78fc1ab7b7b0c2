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
MG_FUNCTION double mg_polygamma(double x, int order) {
    const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    double total = 0, inverse, power, factor = (order + 1) / 2.;
    for (int k = 0; k <= 10; k++) {
        inverse = 1 / (x + k), power = 1;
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
