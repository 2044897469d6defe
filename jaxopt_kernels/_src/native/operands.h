// Checked access to a call's operands.
#pragma once

#include <cstdint>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jk {

namespace ffi = xla::ffi;

// The number of elements in one slice of axis 0.
inline int64_t RowSize(const ffi::AnyBuffer& buffer) {
  int64_t size = 1;
  for (size_t i = 1; i < buffer.dimensions().size(); ++i) size *= buffer.dimensions()[i];
  return size;
}

inline bool HoldsRowsOf(const ffi::AnyBuffer& block, int64_t count, const ffi::AnyBuffer& table) {
  return block.dimensions().size() > 0 && table.dimensions().size() > 0 &&
         block.dimensions()[0] == count && RowSize(block) == RowSize(table) &&
         block.element_type() == table.element_type();
}

// Hands out typed pointers and remembers the first mismatch. Check error() before using any.
template <ffi::DataType dtype>
class Operands {
 public:
  using T = ffi::NativeType<dtype>;

  Operands(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  int64_t Size(size_t arg) {
    auto buffer = args_.get<ffi::AnyBuffer>(arg);
    return Require(buffer.has_value(), "operand", arg, "is missing") ? buffer->element_count() : 0;
  }

  const T* Input(size_t arg, int64_t size) {
    auto buffer = args_.get<ffi::AnyBuffer>(arg);
    const bool fits = buffer.has_value() && Fits(*buffer, size);
    return Require(fits, "operand", arg, "has the wrong dtype or size") ? Data(*buffer) : nullptr;
  }

  const int32_t* Ids(size_t arg, int64_t size) {
    auto buffer = args_.get<ffi::BufferR1<ffi::S32>>(arg);
    const bool fits = buffer.has_value() && static_cast<int64_t>(buffer->element_count()) == size;
    return Require(fits, "operand", arg, "is not a vector of ids") ? buffer->typed_data() : nullptr;
  }

  int64_t RowSize(size_t arg) {
    auto buffer = args_.get<ffi::AnyBuffer>(arg);
    return Require(buffer.has_value(), "operand", arg, "is missing") ? jk::RowSize(*buffer) : 0;
  }

  T* Output(size_t result, int64_t size) {
    auto buffer = results_.get<ffi::AnyBuffer>(result);
    const bool fits = buffer.has_value() && Fits(**buffer, size);
    return Require(fits, "result", result, "has the wrong dtype or size") ? Data(**buffer) : nullptr;
  }

  T* InPlace(size_t arg, size_t result, int64_t size) {
    const T* input = Input(arg, size);
    T* output = Output(result, size);
    Require(size == 0 || input == output, "operand", arg, "is not aliased to its result");
    return output;
  }

  const ffi::Error& error() const { return error_; }

 private:
  static bool Fits(const ffi::AnyBuffer& buffer, int64_t size) {
    return buffer.element_type() == dtype && static_cast<int64_t>(buffer.element_count()) == size;
  }

  static T* Data(const ffi::AnyBuffer& buffer) { return static_cast<T*>(buffer.untyped_data()); }

  bool Require(bool holds, const char* kind, size_t index, const char* problem) {
    if (!holds && error_.success()) {
      error_ = ffi::Error::InvalidArgument(std::string(kind) + " " + std::to_string(index) + " " +
                                           problem);
    }
    return holds;
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  ffi::Error error_;
};

}  // namespace jk
