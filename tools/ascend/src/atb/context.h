// ATB's contexts.
#pragma once

#include "atb/interface.h"

namespace atb {

// Refuses a context that is not live, is of another device, or has no stream.
void *stream_of(const Context *context);

}  // namespace atb
