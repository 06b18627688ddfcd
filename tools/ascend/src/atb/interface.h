// ATB's binary interface. The compiler lays out the tables and mangles the names from this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace atb {

using Status = int32_t;

enum : Status {
    INVALID_PARAMETER = 1,
    KERNEL_CHECK_FAILED = 4,
    WRONG_INPUT_COUNT = 5,
    WRONG_TYPE = 6,
    WRONG_DIMENSION = 8,
    WRONG_SIZE = 9,
    NO_SUCH_MIX = 13,
    WRONG_RANK = 16,
    INVALID_CONTEXT = 20,
    INVALID_STREAM = 21,
    INVALID_OPERATION = 24,
    OUT_OF_DEVICE_MEMORY = 26,
};

struct Tensor {
    int32_t type, format;
    int64_t dims[8];
    uint64_t rank;
    void *device, *host;
    uint64_t bytes;
};

struct TensorVector {
    size_t capacity, length;
    Tensor items[65];
    Tensor *heap;
};

struct VariantPack {
    TensorVector inputs, outputs;
};

static_assert(sizeof(Tensor) == 104 && sizeof(VariantPack) == 13568);

class Context {
  public:
    virtual ~Context() = default;
    virtual Status SetExecuteStream(void *stream) = 0;
    virtual void *GetExecuteStream() const = 0;
};

class Operation {
  public:
    virtual ~Operation() = default;
    virtual std::string GetName() const = 0;
    virtual Status InferShape(const void *inputs, void *outputs) const = 0;
    virtual uint32_t GetInputNum() const = 0;
    virtual uint32_t GetOutputNum() const = 0;
    virtual Status Setup(const VariantPack &pack, uint64_t &workspace_size, Context *context) = 0;
    virtual Status Execute(const VariantPack &pack, uint8_t *workspace, uint64_t workspace_size,
                           Context *context) = 0;
};

Status CreateContext(Context **context);
Status DestroyContext(Context *context);

template <class Parameters>
Status CreateOperation(const Parameters &parameters, Operation **operation);
Status DestroyOperation(Operation *operation);

}  // namespace atb
