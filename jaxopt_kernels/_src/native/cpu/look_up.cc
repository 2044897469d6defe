// Looks up a row in each of several tables for every example, and writes them side by side.
//
// Operands: [the value of a row outside its table]; then for each table, itself and its ids.
// Without that value, ids are clamped.
#include <cstring>

#include "groups.h"

namespace jk {
namespace {

struct Table {
  const char* data;
  const int32_t* ids;
  int64_t rows, bytes;

  const char* Row(int64_t example) const {
    return data + std::clamp<int64_t>(ids[example], 0, rows - 1) * bytes;
  }
};

void LookUp(Call& call) {
  const ffi::DataType dtype = call.NextDtype();
  const int64_t element_bytes = ffi::ByteWidth(dtype), count = call.Option("count");
  const void* fill = call.Option("fills") ? call.Input(dtype, 1).data : nullptr;
  std::vector<Table> tables;
  int64_t width = 0;
  while (call.HasNext()) {
    const int64_t rows = call.NextRows(), row_size = call.NextRowSize();
    call.Require(rows && row_size, "a table is empty");
    const char* data = static_cast<const char*>(call.Input(dtype, rows * row_size).data);
    tables.push_back({data, call.Input<int32_t>(count), rows, row_size * element_bytes});
    width += row_size;
  }
  char* joined = static_cast<char*>(call.Output(dtype, count * width).data);
  if (call.Mismatched() || !width) return;

  const int64_t ahead = CeilDivide(24, tables.size()), per_task = CeilDivide(kChunkSize, width);
  call.Run(CeilDivide(count, per_task), count * width, [&](int64_t task) {
    char* to = joined + task * per_task * width * element_bytes;
    for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, count); ++i) {
      // The processor finds the pages of several rows at once only if they are asked for together.
      for (const Table& table : tables)
        __builtin_prefetch(table.Row(std::min(i + ahead + 1, count - 1)));
      for (const Table& table : tables) {
        if (i + ahead < count) PrefetchRow(table.Row(i + ahead), table.bytes);
        if (!fill || (table.ids[i] >= 0 && table.ids[i] < table.rows)) {
          std::memcpy(to, table.Row(i), table.bytes);
        } else {
          for (int64_t at = 0; at < table.bytes; at += element_bytes) {
            std::memcpy(to + at, fill, element_bytes);
          }
        }
        to += table.bytes;
      }
    }
  });
}

JK_EXPORT(jk_look_up, LookUp);

}  // namespace
}  // namespace jk
