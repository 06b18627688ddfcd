#include "opapi/executor.h"

#include "core/call.h"
#include "core/device.h"
#include "core/handles.h"
#include "core/settings.h"

struct aclOpExecutor {
    std::string operator_name;
    standin::Kernel kernel;
};

namespace standin {

static auto &executors = *new Handles<aclOpExecutor>("executor", ACLNN_NULL_ARGUMENT);

int plan(const char *function, uint64_t *workspace_size, aclOpExecutor **executor,
         const std::function<Kernel()> &make) {
    return call(function, [&] {
        REQUIRE(workspace_size && executor, ACLNN_NULL_ARGUMENT, "a result's pointer is null");
        current_device();
        std::string name = function;
        name.resize(name.rfind("GetWorkspaceSize"));
        Kernel kernel = make();
        *workspace_size = kernel.workspace += (on_nz_chip() ? 2 : 16) * MIB;
        log_call(name, {}, kernel.inputs, kernel.outputs, "accepted", kernel.workspace);
        *executor = executors.add(std::make_shared<aclOpExecutor>(name, std::move(kernel)));
    });
}

int execute(const char *function, void *workspace, uint64_t size, aclOpExecutor *executor,
            void *stream) {
    return call(function, [&] {
        auto planned = executors.take(executor);
        REQUIRE(planned->operator_name == function, ACLNN_INVALID_ARGUMENT,
                "the executor is one of %s", planned->operator_name.c_str());
        launch(std::move(planned->kernel), workspace, size, stream, ACLNN_INVALID_ARGUMENT);
    });
}

}  // namespace standin
