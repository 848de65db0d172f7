#pragma once

#include "ir/value.h"

/// Complex functions over real primitives. They scale before they square, so a result that is
/// finite does not overflow on the way. Branch cuts, signed zeros and infinities follow annex G of
/// C.
namespace envoi::recipes::complex {

struct Complex {
  ir::Value re;
  ir::Value im;
};

Complex select(ir::Value condition, Complex if_true, Complex if_false);

Complex add(Complex z, Complex w);
Complex subtract(Complex z, Complex w);
Complex multiply(Complex z, Complex w);
Complex divide(Complex z, Complex w);
Complex pow(Complex z, Complex w);

Complex negate(Complex z);
Complex conj(Complex z);
Complex sqrt(Complex z);
Complex rsqrt(Complex z);
Complex exp(Complex z);
Complex expm1(Complex z);
Complex log(Complex z);
Complex log1p(Complex z);
Complex log2(Complex z);
Complex log10(Complex z);

Complex sin(Complex z);
Complex cos(Complex z);
Complex tan(Complex z);
Complex sinh(Complex z);
Complex cosh(Complex z);
Complex tanh(Complex z);
Complex asin(Complex z);
Complex acos(Complex z);
Complex atan(Complex z);
Complex asinh(Complex z);
Complex acosh(Complex z);
Complex atanh(Complex z);

}  // namespace envoi::recipes::complex
