#include "core/launch.h"

#include "core/call.h"
#include "core/report.h"
#include "core/settings.h"
#include "core/stream.h"

namespace standin {

static bool overlap(const Tensor &a, const Tensor &b) {
    return a.address < b.address + b.bytes() && b.address < a.address + a.bytes();
}

static void check_places(const Kernel &kernel, const Tensor &workspace, int status) {
    for (const Tensors *tensors : {&kernel.inputs, &kernel.outputs}) {
        for (const Tensor &tensor : *tensors) {
            REQUIRE(is_device_address(tensor.address) && tensor.address % 32 == 0, status,
                    "%s is at %#lx, which is not a device address that 32 divides",
                    tensor.text().c_str(), tensor.address);
            REQUIRE(!kernel.workspace || !overlap(tensor, workspace), status,
                    "%s overlaps the workspace", tensor.text().c_str());
            for (const Tensor &result : kernel.outputs) {
                bool in_place = kernel.results != Results::Apart && tensors == &kernel.inputs &&
                                tensor.address == result.address &&
                                tensor.bytes() == result.bytes();
                REQUIRE(&tensor == &result || in_place || !overlap(tensor, result), status,
                        "the result %s overlaps %s", result.text().c_str(), tensor.text().c_str());
            }
        }
    }
}

static void run_kernel(const Kernel &kernel, const Tensor &workspace, bool wrong) {
    for (const Tensor &tensor : kernel.inputs) check_range(tensor.address, tensor.bytes());
    for (const Tensor &tensor : kernel.outputs) check_range(tensor.address, tensor.bytes());
    if (kernel.workspace) fill(workspace.address, kernel.workspace, POISON);
    if (kernel.check) kernel.check();
    if (!only_shapes_matter()) {
        kernel.compute();
    } else if (kernel.results != Results::Updates) {
        for (const Tensor &result : kernel.outputs) fill(result.address, result.bytes(), 0);
    }
    if (wrong) spoil(kernel.outputs[0]);
}

void launch(Kernel kernel, const void *workspace, uint64_t workspace_size, const void *stream,
            int status) {
    REQUIRE(workspace_size >= kernel.workspace && (workspace || !kernel.workspace), status,
            "the workspace has %lu bytes at %p, and %lu were asked for", workspace_size, workspace,
            kernel.workspace);
    Tensor scratch{I8, ND, {int64_t(kernel.workspace)}, address_of(workspace)};
    check_places(kernel, scratch, status);
    auto run = [kernel = std::move(kernel), scratch, wrong = current_call().gives_wrong_numbers] {
        try {
            run_kernel(kernel, scratch, wrong);
        } catch (Refusal &refusal) {
            refusal.reason += "; the inputs are " + text_of(kernel.inputs);
            throw;
        }
    };
    own_stream(stream)->push({std::string(current_call().name), std::move(run)});
    count("launches");
}

void spoil(const Tensor &result) {
    if (result.type == I32 || result.type == I64) {
        std::vector<int64_t> indices = result.integers();
        for (int64_t &index : indices) index = index == 0;
        result.store(indices);
    } else {
        fill(result.address, result.bytes(), 0x4242);
    }
}

}  // namespace standin
