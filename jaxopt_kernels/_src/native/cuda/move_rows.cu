// Copies rows of any dtype out of a table, or into it. Ids outside the table are padding.
#include "../ffi/moved_rows.h"
#include "call.h"
#include "grid.h"

namespace jk::cuda {
namespace {

template <typename Unit>
struct Copy {
  using Shared = NoSharedMemory;
  Unit *table, *listed;
  const int32_t* ids;
  int64_t rows, row_units, size;
  bool puts;
  Grid grid = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    const Range units = grid.Find(block).Of(size, kThreads);
    EachThread([&](int thread) {
      for (int64_t i = units.begin + thread; i < units.end; i += kThreads) {
        const int64_t place = i / row_units, id = ids[place], at = i + (id - place) * row_units;
        if (id >= 0 && id < rows) {
          puts ? table[at] = listed[i] : listed[i] = table[at];
        } else if (!puts) {
          listed[i] = Unit{};
        }
      }
    });
  }
};

// Returns whether the rows consist of such units.
template <typename Unit>
bool CopyAs(Call& call, const MovedRows& moved, bool puts) {
  constexpr int64_t kBytes = sizeof(Unit);
  void *table = moved.table.data, *block = moved.block.data;
  if (moved.RowBytes() % kBytes || !IsAligned(table, kBytes) || !IsAligned(block, kBytes)) {
    return false;
  }
  const int64_t units = moved.RowBytes() / kBytes;
  Copy<Unit> kernel{static_cast<Unit*>(table),
                    static_cast<Unit*>(block),
                    moved.ids,
                    moved.rows,
                    units,
                    moved.count * units,
                    puts};
  kernel.grid.Add(BlocksFor(kernel.size, kThreads));
  call.Launch(kernel.grid.blocks(), kernel);
  return true;
}

template <bool kPuts>
void MoveRows(Call& call) {
  const MovedRows moved(call, kPuts);
  if (!call.IsReady()) return;
  CopyAs<Pack<uint32_t, 4>>(call, moved, kPuts) || CopyAs<uint32_t>(call, moved, kPuts) ||
      CopyAs<uint8_t>(call, moved, kPuts);
}

JK_EXPORT(jk_take_rows, MoveRows<false>);
JK_EXPORT(jk_put_rows, MoveRows<true>);

}  // namespace
}  // namespace jk::cuda
