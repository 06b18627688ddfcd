#include "atb/operation.h"

#include <cstring>
#include <utility>

#include "atb/context.h"
#include "core/call.h"
#include "core/handles.h"

namespace atb {
namespace {

Tensors operands_of(const TensorVector &tensors, uint32_t count, bool read_host) {
    REQUIRE(tensors.length == count && !tensors.heap, WRONG_INPUT_COUNT,
            "there are %zu tensors where %u belong", tensors.length, count);
    Tensors operands;
    operands.reserve(count);
    for (const Tensor &given : std::span(tensors.items, count)) {
        REQUIRE(given.rank >= 1 && given.rank <= 8, WRONG_RANK, "a rank is %lu", given.rank);
        Operand &tensor = operands.emplace_back(Type(given.type), Format(given.format),
                                                Dims(given.dims, given.dims + given.rank),
                                                address_of(given.device));
        REQUIRE(size_of(tensor.type) && (tensor.format == ND || tensor.format == NZ), NO_SUCH_MIX,
                "the stand-in has no tensors of type %d and format %d", given.type, given.format);
        REQUIRE(std::ranges::min(tensor.dims) > 0, WRONG_SIZE, "%s is empty",
                tensor.text().c_str());
        REQUIRE(given.bytes == uint64_t(tensor.elements() * size_of(tensor.type)), WRONG_SIZE,
                "%s is said to have %lu bytes", tensor.text().c_str(), given.bytes);
        if (read_host && given.host && tensor.type == I32) {
            auto *values = static_cast<const int32_t *>(given.host);
            tensor.host.emplace(values, values + tensor.elements());
        }
    }
    return operands;
}

// `Execute` may bring other addresses than `Setup` did, and nothing else.
bool move_to(Tensors &prepared, const Tensors &given) {
    bool moved = false;
    for (size_t i = 0; i < given.size(); i++) {
        REQUIRE(given[i].type == prepared[i].type && given[i].format == prepared[i].format &&
                    given[i].dims == prepared[i].dims,
                INVALID_PARAMETER, "%s was %s in Setup", given[i].text().c_str(),
                prepared[i].text().c_str());
        moved |= std::exchange(prepared[i].address, given[i].address) != given[i].address;
    }
    return moved;
}

class DefinedOperation final : public Operation {
  public:
    DefinedOperation(const std::string &name, std::span<const std::byte> bytes,
                     Definition definition)
        : name(name), parameters(bytes.size() / 4), definition(std::move(definition)) {
        memcpy(parameters.data(), bytes.data(), bytes.size());
    }

    std::string GetName() const override { return name; }
    uint32_t GetInputNum() const override { return definition.inputs; }
    uint32_t GetOutputNum() const override { return definition.outputs; }

    Status InferShape(const void *, void *) const override {
        return call(__func__,
                    [] { refuse(INVALID_PARAMETER, "the stand-in does not infer shapes"); });
    }

    Status Setup(const VariantPack &pack, uint64_t &workspace_size, Context *context) override {
        return call(setup_name, [&] {
            prepared.reset();
            stream_of(context);
            inputs = operands_of(pack.inputs, definition.inputs, true);
            outputs = operands_of(pack.outputs, definition.outputs, false);
            try {
                prepared = plan();
            } catch (Refusal &refusal) {
                refusal.reason += "; it takes " + text_of(inputs) + " to " + text_of(outputs);
                log_call(name, parameters, inputs, outputs, format("setup %d", refusal.status), 0);
                throw;
            }
            workspace_size = prepared->workspace;
            const char *verdict = prepared->tiling_failure.empty() ? "accepted" : "execute 1";
            log_call(name, parameters, inputs, outputs, verdict, workspace_size);
        });
    }

    Status Execute(const VariantPack &pack, uint8_t *workspace, uint64_t workspace_size,
                   Context *context) override {
        return call(execute_name, [&] {
            std::optional<Kernel> kernel = std::exchange(prepared, std::nullopt);
            REQUIRE(kernel, INVALID_PARAMETER, "every Execute needs a Setup of its own");
            REQUIRE(kernel->tiling_failure.empty(), INVALID_PARAMETER, "tiling failed: %s",
                    kernel->tiling_failure.c_str());
            bool moved = move_to(inputs, operands_of(pack.inputs, definition.inputs, false));
            moved |= move_to(outputs, operands_of(pack.outputs, definition.outputs, false));
            if (moved) kernel = plan();
            if (kernel->results == Results::Updates) require_updates_in_place();
            launch(std::move(*kernel), workspace, workspace_size, stream_of(context),
                   INVALID_PARAMETER);
        });
    }

  private:
    Kernel plan() const {
        Kernel kernel{inputs, outputs};
        definition.plan(inputs, outputs, kernel);
        return kernel;
    }

    void require_updates_in_place() const {
        for (const Operand &result : outputs) {
            REQUIRE(std::ranges::count(inputs, result.address, &Operand::address),
                    INVALID_PARAMETER,
                    "it works in place, so its result must be the input that it changes");
        }
    }

    std::string name, setup_name = "Setup." + name, execute_name = "Execute." + name;
    std::vector<int32_t> parameters;
    Definition definition;
    Tensors inputs, outputs;
    std::optional<Kernel> prepared;
};

auto &operations = *new Handles<DefinedOperation>("operation", INVALID_OPERATION);

}  // namespace

Status create(const std::string &name, std::span<const std::byte> parameters, Operation **operation,
              const std::function<Definition()> &define) {
    return call("CreateOperation." + name, [&] {
        REQUIRE(operation, INVALID_PARAMETER, "the result's pointer is null");
        *operation = operations.add(std::make_shared<DefinedOperation>(name, parameters, define()));
    });
}

Status DestroyOperation(Operation *operation) {
    return call(__func__, [&] { operations.take(operation); });
}

void require_mix(bool is_in_table, const Kernel &kernel) {
    REQUIRE(is_in_table, NO_SUCH_MIX, "no kernel has this mix of types and formats");
    bool has_bf16 = std::ranges::count(kernel.inputs, BF16, &Operand::type) ||
                    std::ranges::count(kernel.outputs, BF16, &Operand::type);
    REQUIRE(!has_bf16 || !on_nz_chip(), WRONG_TYPE, "this chip has no bf16");
}

bool all_nd(const Tensors &tensors) { return !std::ranges::count(tensors, NZ, &Operand::format); }

bool all_of_type(const Tensors &tensors, Type type) {
    return std::ranges::count(tensors, type, &Operand::type) == std::ssize(tensors);
}

void require_shape(const Operand &tensor, const char *role, const Dims &dims) {
    REQUIRE(tensor.dims == dims, WRONG_DIMENSION, "%s must be %s", role,
            Operand{tensor.type, tensor.format, dims}.text().c_str());
}

const std::vector<int32_t> &host_values(const Operand &tensor, const char *role) {
    REQUIRE(tensor.host, INVALID_PARAMETER, "%s must have a host pointer", role);
    return *tensor.host;
}

uint64_t workspace_of(std::initializer_list<int64_t> buffers) {
    uint64_t total = 0;
    for (int64_t bytes : buffers) total += round_up(bytes, 512);
    return total;
}

}  // namespace atb
