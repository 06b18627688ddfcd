// Making and destroying aclnn's descriptors.
#include "core/descriptors.h"

#include "core/call.h"

using namespace standin;

extern "C" {

int aclnnInit(const char *) {
    return call(__func__, [] {});
}

aclTensor *aclCreateTensor(const int64_t *dims, uint64_t rank, int type, const int64_t *strides,
                           int64_t offset, int format, const int64_t *stored_dims,
                           uint64_t stored_rank, void *data) {
    aclTensor *handle = nullptr;
    call(__func__, [&] {
        REQUIRE(dims && rank >= 1 && rank <= 8, ACLNN_INVALID_ARGUMENT,
                "the stand-in takes 1 to 8 dimensions, not %lu", rank);
        REQUIRE(size_of(Type(type)) && (format == ND || format == NZ), ACLNN_INVALID_ARGUMENT,
                "the stand-in has no tensors of type %d and format %d", type, format);
        auto tensor = std::make_shared<aclTensor>();
        Address start = address_of(data) + offset * size_of(Type(type));
        tensor->view = {Type(type), Format(format), Dims(dims, dims + rank), start};
        tensor->offset = offset;
        tensor->strides.resize(rank);
        for (int64_t axis = rank - 1, dense = 1; axis >= 0; dense *= dims[axis--]) {
            tensor->strides[axis] = strides ? strides[axis] : dense;
        }
        if (stored_dims) tensor->stored_dims.assign(stored_dims, stored_dims + stored_rank);
        handle = acl_tensors.add(tensor);
    });
    return handle;
}

int aclDestroyTensor(const aclTensor *tensor) {
    return call(__func__, [&] {
        if (tensor) acl_tensors.take(tensor);
    });
}

// It keeps a copy of the value.
aclScalar *aclCreateScalar(void *value, int type) {
    aclScalar *handle = nullptr;
    call(__func__, [&] {
        REQUIRE(value && type == F32, ACLNN_INVALID_ARGUMENT, "the stand-in has only f32 scalars");
        handle = acl_scalars.add(std::make_shared<aclScalar>(*static_cast<float *>(value)));
    });
    return handle;
}

int aclDestroyScalar(const aclScalar *scalar) {
    return call(__func__, [&] {
        if (scalar) acl_scalars.take(scalar);
    });
}

aclIntArray *aclCreateIntArray(const int64_t *values, uint64_t count) {
    aclIntArray *handle = nullptr;
    call(__func__, [&] {
        handle = acl_int_arrays.add(std::make_shared<aclIntArray>(Dims(values, values + count)));
    });
    return handle;
}

int aclDestroyIntArray(const aclIntArray *array) {
    return call(__func__, [&] {
        if (array) acl_int_arrays.take(array);
    });
}

aclTensorList *aclCreateTensorList(const aclTensor *const *tensors, uint64_t count) {
    aclTensorList *handle = nullptr;
    call(__func__, [&] {
        handle = acl_tensor_lists.add(std::make_shared<aclTensorList>());
        handle->tensors.assign(tensors, tensors + count);
    });
    return handle;
}

// A list owns its tensors.
int aclDestroyTensorList(const aclTensorList *handle) {
    return call(__func__, [&] {
        if (!handle) return;
        auto list = acl_tensor_lists.take(handle);
        for (const aclTensor *tensor : list->tensors) acl_tensors.take(tensor);
    });
}
}
