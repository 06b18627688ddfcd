// DynamicQuant: int8 rows, each with a scale of its own.
#include "core/settings.h"
#include "opapi/arguments.h"
#include "opapi/executor.h"

using namespace standin;

extern "C" int aclnnDynamicQuantGetWorkspaceSize(const aclTensor *input, const aclTensor *smooth,
                                                 const aclTensor *out, const aclTensor *scale_out,
                                                 uint64_t *size, aclOpExecutor **executor) {
    return plan(__func__, size, executor, [&] {
        ACCEPT(!smooth, "the stand-in takes no smoothing");
        Tensor x = dense(input, "x");
        ACCEPT(is_half(x.type) && x.rank() >= 2, "x cannot be %s", x.text().c_str());
        ACCEPT(!on_nz_chip() || x.width() % 32 == 0, "a row must be a multiple of 32");
        Tensor y = dense(out, "y", I8, {x.dims});
        Tensor scale = dense(scale_out, "the scale", F32, {Dims(x.dims.begin(), x.dims.end() - 1)});
        Kernel kernel{{x}, {y, scale}};
        kernel.compute = [=] {
            scale.store(quantize_rows(x.floats(), x.width(), reinterpret_cast<int8_t *>(y.data())));
        };
        return kernel;
    });
}
DEFINE_LAUNCH(aclnnDynamicQuant)
