// The calling convention of every kernel, on every platform. Its Python side is library.py.
//
// Options are named lists of integers that are fixed when the program is traced. Numbers are named
// scalars that may be traced: the first operand holds them, and the attribute `numbers` their
// names.
#pragma once

#include <string_view>

#include "operands.h"

namespace jk {

// The host cannot read a GPU's numbers without waiting for it. So there each number stands in as
// -1 - its index, until the kernel looks it up. A default for a missing one must not be negative.
enum class Memory { kHost, kDevice };

class Arguments : public Operands {
 public:
  Arguments(ffi::Dictionary attributes, ffi::RemainingArgs args, ffi::RemainingRets results,
            Memory memory = Memory::kHost)
      : Operands(args, results), attributes_(attributes), memory_(memory) {
    const auto names = attributes.get<std::string_view>("numbers");
    if (!names.has_value()) return;
    names_ = *names;
    numbers_ = AnyFloats(1 + std::count(names_.begin(), names_.end(), ' '));
    Require(!numbers_.Is16Bit(), "the numbers have the wrong dtype");
  }

  // Arithmetic is in the dtype of the numbers.
  bool IsDouble() const { return numbers_.dtype == ffi::F64; }

  std::optional<double> OptionalNumber(std::string_view name) const {
    std::optional<double> found;
    for (size_t i = 0, at = 0; i < static_cast<size_t>(numbers_.size); ++i) {
      const size_t end = names_.find(' ', at);
      if (names_.substr(at, end - at) == name) {
        numbers_.AsStored(
            [&](auto* x) { found = memory_ == Memory::kHost ? Widen(x[i]) : -1.0 - i; });
      }
      at = end + 1;
    }
    return found;
  }

  double Number(std::string_view name) {
    const auto number = OptionalNumber(name);
    if (!number) Require(false, ("the number " + std::string(name) + " is missing").c_str());
    return number.value_or(0);
  }

  // Empty if the option was not given.
  ffi::Span<const int64_t> Options(std::string_view name) const {
    const auto list = attributes_.get<ffi::Span<const int64_t>>(name);
    return list.has_value() ? *list : ffi::Span<const int64_t>();
  }

  int64_t Option(std::string_view name) {
    const auto list = Options(name);
    if (list.size() == 1) return list[0];
    Require(false, ("the option " + std::string(name) + " must be one integer").c_str());
    return 0;
  }

 protected:
  Floats numbers_;

 private:
  ffi::Dictionary attributes_;
  Memory memory_;
  std::string_view names_;
};

}  // namespace jk
