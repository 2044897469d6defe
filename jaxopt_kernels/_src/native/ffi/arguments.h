// The calling convention of every kernel, on every platform. Its Python side is library.py.
//
// Options are named lists of integers that are fixed when the program is traced. Numbers are named
// scalars that may be traced: the first operand holds them, and the attribute `numbers` their
// names.
#pragma once

#include <string_view>

#include "operands.h"

namespace jk {

class Arguments : public Operands {
 public:
  Arguments(ffi::Dictionary attributes, ffi::RemainingArgs args, ffi::RemainingRets results)
      : Operands(args, results), attributes_(attributes) {
    const auto names = attributes.get<std::string_view>("numbers");
    if (!names.has_value()) return;
    names_ = *names;
    numbers_ = AnyFloats(1 + std::count(names_.begin(), names_.end(), ' '));
  }

  // Arithmetic is in the dtype of the numbers.
  bool IsDouble() const { return numbers_.dtype == ffi::F64; }

  std::optional<double> OptionalNumber(std::string_view name) const {
    std::optional<double> found;
    for (size_t i = 0, at = 0; i < static_cast<size_t>(numbers_.size); ++i) {
      const size_t end = names_.find(' ', at);
      if (names_.substr(at, end - at) == name)
        numbers_.AsStored([&](auto* x) { found = Widen(x[i]); });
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

 private:
  ffi::Dictionary attributes_;
  std::string_view names_;
  Floats numbers_;
};

}  // namespace jk
