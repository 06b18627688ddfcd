// aclnn's descriptors, which one library makes and another reads.
#pragma once

#include "core/handles.h"
#include "core/tensor.h"

struct aclTensor {
    standin::Tensor view;  // Its address includes the offset.
    standin::Dims strides, stored_dims;
    int64_t offset;
};

struct aclScalar {
    float value;
};

struct aclIntArray {
    standin::Dims values;
};

struct aclTensorList {
    std::vector<const aclTensor *> tensors;
};

namespace standin {

extern Handles<aclTensor> &acl_tensors;
extern Handles<aclScalar> &acl_scalars;
extern Handles<aclIntArray> &acl_int_arrays;
extern Handles<aclTensorList> &acl_tensor_lists;

}  // namespace standin
