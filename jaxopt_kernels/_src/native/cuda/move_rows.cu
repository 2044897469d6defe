// Copies rows of any dtype out of a table, or into it. Ids outside the table are padding.
#include "../ffi/moved_rows.h"
#include "call.h"
#include "grid.h"

namespace jk::cuda {
namespace {

template <typename Word>
struct Copy {
  using Shared = NoSharedMemory;
  Word *table, *listed;
  const int32_t* ids;
  int64_t rows, row_words, size;
  bool puts;
  Grid grid = {};

  JK_DEVICE void operator()(int block, Shared&) const {
    const Range words = grid.Find(block).Of(size, kThreads);
    EachThread([&](int thread) {
      for (int64_t i = words.begin + thread; i < words.end; i += kThreads) {
        const int64_t place = i / row_words, id = ids[place], at = i + (id - place) * row_words;
        if (id >= 0 && id < rows) {
          puts ? table[at] = listed[i] : listed[i] = table[at];
        } else if (!puts) {
          listed[i] = Word{};
        }
      }
    });
  }
};

// Returns whether the rows consist of such words.
template <typename Word>
bool CopyAs(Call& call, const MovedRows& moved, bool puts) {
  constexpr int64_t kBytes = sizeof(Word);
  void *table = moved.table.data, *block = moved.block.data;
  if (moved.RowBytes() % kBytes || !IsAligned(table, kBytes) || !IsAligned(block, kBytes)) {
    return false;
  }
  const int64_t words = moved.RowBytes() / kBytes;
  Copy<Word> kernel{static_cast<Word*>(table),
                    static_cast<Word*>(block),
                    moved.ids,
                    moved.rows,
                    words,
                    moved.count * words,
                    puts};
  kernel.grid.Add(kernel.size, kThreads);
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
