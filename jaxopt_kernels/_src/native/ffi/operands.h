// Checked access to a call's operands and results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "arrays.h"

namespace jk {

// Hands out operands and results in order, and remembers the first mismatch. No pointer may be
// used unless Mismatched() is false after the last one was taken.
class Operands {
 public:
  Operands(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  bool HasNext() const { return next_arg_ < args_.size() && error_.success(); }

  // The next operand's size and dtype, the lengths of its first and last axes, and the size of a
  // row.
  int64_t NextSize() const { return Next() ? Next()->element_count() : 0; }
  ffi::DataType NextDtype() const { return Next() ? Next()->element_type() : ffi::F32; }
  int64_t NextRows() const { return NextRank() ? Next()->dimensions()[0] : 1; }
  int64_t NextLastAxis() const { return NextRank() ? Next()->dimensions().back() : 1; }
  int64_t NextRowSize() const {
    int64_t size = 1;
    for (size_t i = 1; i < NextRank(); ++i) size *= Next()->dimensions()[i];
    return size;
  }

  Floats Input(ffi::DataType dtype, int64_t size) {
    const auto buffer = Next();
    return Checked(buffer ? &*buffer : nullptr, dtype, size, "operand", next_arg_++);
  }

  Floats Output(ffi::DataType dtype, int64_t size) {
    auto result = results_.get<ffi::AnyBuffer>(next_result_);
    return Checked(result.has_value() ? &**result : nullptr, dtype, size, "result", next_result_++);
  }

  // The next result, whatever its size.
  Floats Output(ffi::DataType dtype) {
    auto result = results_.get<ffi::AnyBuffer>(next_result_);
    return Output(dtype, result.has_value() ? (*result)->element_count() : 0);
  }

  Floats AnyFloats(int64_t size) {
    const ffi::DataType dtype = NextDtype();
    const bool wide = dtype == ffi::F32 || dtype == ffi::F64;
    Require(wide || dtype == ffi::F16 || dtype == ffi::BF16, "an operand has the wrong dtype");
    return Input(dtype, size);
  }

  template <typename T>
  T* Input(int64_t size) {
    return static_cast<T*>(Input(kDtype<T>, size).data);
  }

  template <typename T>
  T* Output(int64_t size) {
    return static_cast<T*>(Output(kDtype<T>, size).data);
  }

  // Takes the next result, which must be this operand's own memory.
  void Overwrite(const Floats& operand) {
    const bool same = Output(operand.dtype, operand.size).data == operand.data;
    Require(same || operand.size == 0, "an operand is not aliased to its result");
  }

  void Require(bool holds, const char* problem) {
    if (!holds && error_.success()) error_ = ffi::Error::InvalidArgument(problem);
  }

  bool Mismatched() {
    Require(next_arg_ == args_.size() && next_result_ == results_.size(),
            "there are too many operands or results");
    return error_.failure();
  }

  const ffi::Error& error() const { return error_; }

 private:
  std::optional<ffi::AnyBuffer> Next() const {
    auto buffer = args_.get<ffi::AnyBuffer>(next_arg_);
    return buffer.has_value() ? std::optional(*buffer) : std::nullopt;
  }

  size_t NextRank() const { return Next() ? Next()->dimensions().size() : 0; }

  Floats Checked(const ffi::AnyBuffer* buffer, ffi::DataType dtype, int64_t size, const char* kind,
                 size_t index) {
    const char* problem = " is missing";
    if (buffer) {
      const size_t width = std::clamp<size_t>(ffi::ByteWidth(dtype), 1, 8);
      const bool fits =
          buffer->element_type() == dtype && static_cast<int64_t>(buffer->element_count()) == size;
      if (fits && (!size || IsAligned(buffer->untyped_data(), width))) {
        return {buffer->untyped_data(), dtype, size};
      }
      problem = fits ? " is not aligned to its dtype" : " has the wrong dtype or size";
    }
    Require(false, (kind + (" " + std::to_string(index)) + problem).c_str());
    return {};
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  size_t next_arg_ = 0, next_result_ = 0;
  ffi::Error error_;
};

}  // namespace jk
