// The two steps of every aclnn operator: planning, and launching the plan.
#pragma once

#include "core/launch.h"

struct aclOpExecutor;

namespace standin {

// Runs an operator's checks, and gives the caller its kernel as an executor. The workspace of the
// kernel is what it needs beside the part that every operator asks for.
int plan(const char *function, uint64_t *workspace_size, aclOpExecutor **executor,
         const std::function<Kernel()> &make);

int execute(const char *function, void *workspace, uint64_t size, aclOpExecutor *executor,
            void *stream);

// The second function is the same for every operator.
#define DEFINE_LAUNCH(name)                                                                      \
    extern "C" int name(void *workspace, uint64_t size, aclOpExecutor *executor, void *stream) { \
        return standin::execute(#name, workspace, size, executor, stream);                       \
    }

}  // namespace standin
