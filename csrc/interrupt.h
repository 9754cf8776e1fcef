// How a long op lets Ctrl-C through. The extension module supplies the check.
#pragma once

namespace torch_polar {

// Throws if a signal's handler does. It takes the GIL, so call it seldom, and from no worker
// thread.
inline void (*check_for_interrupt)() = [] {};

}  // namespace torch_polar
