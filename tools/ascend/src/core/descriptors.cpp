#include "core/descriptors.h"

namespace standin {

Handles<aclTensor> &acl_tensors = *new Handles<aclTensor>("aclTensor", ACLNN_NULL_ARGUMENT);
Handles<aclScalar> &acl_scalars = *new Handles<aclScalar>("aclScalar", ACLNN_NULL_ARGUMENT);
Handles<aclIntArray> &acl_int_arrays =
    *new Handles<aclIntArray>("aclIntArray", ACLNN_NULL_ARGUMENT);
Handles<aclTensorList> &acl_tensor_lists =
    *new Handles<aclTensorList>("aclTensorList", ACLNN_NULL_ARGUMENT);

}  // namespace standin
