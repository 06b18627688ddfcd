#include "core/tensor.h"

#include "core/report.h"
#include "core/settings.h"

namespace standin {

static std::string joined(const auto &items, const char *separator, auto to_text) {
    std::string text;
    for (auto &item : items) text.append(text.empty() ? "" : separator).append(to_text(item));
    return text;
}

static std::string list_of(const auto &numbers) {
    return '[' + joined(numbers, ", ", [](int64_t number) { return std::to_string(number); }) + ']';
}

int64_t Tensor::elements() const {
    int64_t product = 1;
    for (int64_t dim : dims) product *= dim;
    return product;
}

int64_t Tensor::bytes() const {
    // With four dimensions or more, the shape already shows the strips.
    if (format != NZ || rank() < 2 || rank() > 3) return elements() * size_of(type);
    int64_t height = dims[rank() - 2], matrices = rows() / height;
    return matrices * round_up(height, 16) * round_up(width(), strip_width(type)) * size_of(type);
}

Floats Tensor::floats() const {
    Floats values(elements());
    widen(type, data(), values.size(), values.data());
    return values;
}

std::vector<int64_t> Tensor::integers() const {
    std::vector<int64_t> values(elements());
    if (size_of(type) == 8) {
        std::copy_n(reinterpret_cast<int64_t *>(data()), values.size(), values.begin());
    } else {
        std::copy_n(reinterpret_cast<int32_t *>(data()), values.size(), values.begin());
    }
    return values;
}

void Tensor::store(const Floats &values) const { narrow(type, values.data(), elements(), data()); }

void Tensor::store(const std::vector<int64_t> &values) const {
    if (size_of(type) == 8) {
        std::copy_n(values.begin(), elements(), reinterpret_cast<int64_t *>(data()));
    } else {
        std::copy_n(values.begin(), elements(), reinterpret_cast<int32_t *>(data()));
    }
}

std::string Tensor::text() const {
    return std::string(name_of(type)) + (format == NZ ? " NZ " : " ") + list_of(dims);
}

std::string text_of(const Tensors &tensors) {
    return joined(tensors, ", ", [](const Tensor &tensor) { return tensor.text(); });
}

static std::string json_of(const Tensors &tensors, bool with_values) {
    return joined(tensors, ",", [&](const Tensor &tensor) {
        std::string json = format(R"({"type":%d,"format":%d,"dims":)", tensor.type, tensor.format);
        json += list_of(tensor.dims);
        if (with_values && tensor.host) json += R"(,"values":)" + list_of(*tensor.host);
        return json + '}';
    });
}

void log_call(const std::string &operation, const std::vector<int32_t> &parameters,
              const Tensors &inputs, const Tensors &outputs, const std::string &verdict,
              uint64_t workspace) {
    if (settings().report.empty()) return;
    auto fields = [&](bool with_values) {
        return format(R"({"chip":"%s","name":"%s","operation":"%s","verdict":"%s","usual":true,)",
                      settings().chip_name.c_str(), operation.c_str(),
                      operation.substr(0, operation.find('.')).c_str(), verdict.c_str()) +
               R"("parameters":)" + list_of(parameters) + R"(,"inputs":[)" +
               json_of(inputs, with_values) + R"(],"outputs":[)" + json_of(outputs, false) + ']';
    };
    // Lengths change at every step, so they do not make a call distinct.
    log_call(fields(false), fields(true) + format(R"(,"workspace":%lu})", workspace));
}

}  // namespace standin
