// One custom call's buffers and attributes, by the names that Python gave them.
#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "core/buffer.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops::xla {

namespace ffi = ::xla::ffi;

using Numbers = ffi::Span<const int64_t>;

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands),
        results_(results),
        attributes_(attributes),
        operand_names_(attribute<std::string_view>("operands")),
        result_names_(attribute<std::string_view>("results")) {}

  Buffer operand(std::string_view name) const {
    const int index = position(operand_names_, name);
    return index < 0 ? Buffer{} : decode(checked(operands_.get<ffi::AnyBuffer>(index)));
  }

  Buffer result(std::string_view name) const {
    const int index = position(result_names_, name);
    return index < 0 ? Buffer{} : decode(*checked(results_.get<ffi::AnyBuffer>(index)));
  }

  // The operands, and then the results.
  int buffers() const { return operands_.size() + results_.size(); }

  Buffer buffer(size_t number) const {
    if (number < operands_.size()) return decode(checked(operands_.get<ffi::AnyBuffer>(number)));
    return decode(*checked(results_.get<ffi::AnyBuffer>(number - operands_.size())));
  }

  Buffer first_result() const { return decode(*checked(results_.get<ffi::AnyBuffer>(0))); }

  template <class T>
  T attribute(std::string_view name) const {
    return checked(attributes_.get<T>(name));
  }

  DType dtype_attribute(std::string_view name) const {
    const auto value = attribute<std::string_view>(name);
    for (const Known& known : kDTypes) {
      if (known.name == value) return known.ours;
    }
    throw std::invalid_argument("unsupported dtype " + std::string(value));
  }

  // All ones is NaN in every float type, so that an element that a kernel leaves unwritten shows.
  void poison_results() const {
    for (size_t index = 0; index < results_.size(); ++index) {
      const Buffer buffer = decode(*checked(results_.get<ffi::AnyBuffer>(index)));
      bool is_operand = false;
      for (size_t i = 0; i < operands_.size(); ++i)
        is_operand |= checked(operands_.get<ffi::AnyBuffer>(i)).untyped_data() == buffer.data;
      if (!is_operand) std::memset(buffer.data, -1, buffer.bytes());
    }
  }

 private:
  struct Known {
    std::string_view name;
    ffi::DataType xla;
    DType ours;
  };
  static constexpr Known kDTypes[] = {
      {"float16", ffi::F16, DType::kFloat16},
      {"bfloat16", ffi::BF16, DType::kBFloat16},
      {"float32", ffi::F32, DType::kFloat32},
      {"float64", ffi::F64, DType::kFloat64},
      {"int8", ffi::S8, DType::kInt8},
      {"int32", ffi::S32, DType::kInt32},
      {"bool", ffi::PRED, DType::kUInt8},
      {"uint8", ffi::U8, DType::kUInt8},
      {"complex64", ffi::C64, DType::kComplex64},
      {"complex128", ffi::C128, DType::kComplex128},
  };

  template <class T>
  static T checked(ffi::ErrorOr<T> value) {
    if (value.has_error()) throw std::invalid_argument(value.error().message());
    return std::move(*value);
  }

  static int position(std::string_view names, std::string_view name) {
    for (int index = 0;; ++index) {
      const size_t space = names.find(' ');
      if (names.substr(0, space) == name) return index;
      if (space == names.npos) return -1;
      names.remove_prefix(space + 1);
    }
  }

  static Buffer decode(const ffi::AnyBuffer& buffer) {
    auto dtype = static_cast<DType>(ffi::ByteWidth(buffer.element_type()));
    for (const Known& known : kDTypes)
      dtype = known.xla == buffer.element_type() ? known.ours : dtype;
    const auto shape = buffer.dimensions();
    return {static_cast<char*>(buffer.untyped_data()), dtype, shape.begin(),
            static_cast<int>(shape.size())};
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::string_view operand_names_;
  std::string_view result_names_;
};

}  // namespace jax_ops::xla
