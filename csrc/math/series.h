// Written by tools/fit_series.py. Errors are those of the whole function, with these coefficients
// and exact arithmetic, in eps: the spacing of V at 1.
#pragma once

#include "math/lanes.h"

namespace torch_polar::math {

// sin(pi r) = 3 r + r S(u), u = r^2 in [0, 0.0625].
template <class V>
POLAR_INLINE V sine_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.017 eps.
    return horner(u, 0.14159265358979323, -5.1677127800499507, 2.5501640398727701,
                  -0.59926452890609527, 0.082145868352869703, -0.0073700123683728119,
                  0.00046149460944612162);
  } else {
    // Within 0.038 eps.
    return horner(u, 0.141592652, -5.16770887, 2.54980588, -0.589503169);
  }
}

// cos(pi r) = 1 + u S(u), u = r^2 in [0, 0.0625].
template <class V>
POLAR_INLINE V cosine_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.0015 eps.
    return horner(u, -4.934802200544679, 4.058712126416677, -1.3352627688452225,
                  0.23533062989013281, -0.025806878695844044, 0.0019293855803109181,
                  -0.00010320312698064205);
  } else {
    // Within 0.0055 eps.
    return horner(u, -4.93480206, 4.05869627, -1.33473885, 0.228761002);
  }
}

// atan(t) / pi = t (1/4 + (1 - u) S(u)), u = t^2 in [0, 1].
template <class V>
POLAR_INLINE V arctangent_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.0064 eps.
    return mad(u,
               horner(u * u, -0.037793409210804312, -0.019604272838325124, -0.013173760168466988,
                      -0.0099080340133201553, -0.0079069641107036952, -0.0062729085845616411,
                      -0.0040739660012191255, -0.0015183308235774086, -0.00020431732312420098,
                      -3.802419044761488e-06),
               horner(u * u, 0.068309886183790677, 0.025868568025612961, 0.015763491717375969,
                      0.011311486492678696, 0.0088086043547784959, 0.007102652919452856,
                      0.0052850790280260448, 0.002736038321342915, 0.0006560322805112147,
                      4.0454623629218757e-05));
  } else {
    // Within 0.0055 eps.
    return mad(
        u, horner(u * u, -0.0377932824, -0.0195255112, -0.0112599721, -0.00275252969),
        horner(u * u, 0.0683098882, 0.0258626584, 0.0152522782, 0.00679967878, 0.000529397978));
  }
}

// sinh(r) = r + r u S(u), u = r^2 in [0, 0.122].
template <class V>
POLAR_INLINE V sinh_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.0011 eps.
    return horner(u, 0.16666666666666666, 0.0083333333333285593, 0.00019841269871275581,
                  2.755725736993761e-06, 2.5104894797294545e-08);
  } else {
    // Within 0.00011 eps.
    return horner(u, 0.166666672, 0.00833318196, 0.00019966859);
  }
}

// cosh(r) = 1 + u S(u), u = r^2 in [0, 0.122].
template <class V>
POLAR_INLINE V cosh_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.063 eps.
    return horner(u, 0.5, 0.041666666666612416, 0.0013888888923578857, 2.4801512631264808e-05,
                  2.7623638230067483e-07);
  } else {
    // Within 0.0017 eps.
    return horner(u, 0.5, 0.0416664965, 0.00139319873);
  }
}

// log((1 + s) / (1 - s)) = 2 s + s u S(u), u = s^2 in [0, 0.0296].
template <class V>
POLAR_INLINE V logarithm_series(V u) {
  if constexpr (kIsDouble<V>) {
    // Within 0.0041 eps.
    return mad(u, horner(u * u, 0.39999999999739827, 0.22222203701019208, 0.15319744693185641),
               horner(u * u, 0.66666666666666663, 0.28571428684324884, 0.18183324417821276,
                      0.14741994774993553));
  } else {
    // Within 0.007 eps.
    return horner(u, 0.666666687, 0.399894893, 0.295773715);
  }
}

}  // namespace torch_polar::math
