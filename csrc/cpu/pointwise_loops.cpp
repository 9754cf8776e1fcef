// Runs a formula's dense loop on tensors of any layout and dtype, through buffers where it must.
#include <optional>
#include <vector>

#include "cpu/dense_loop.h"
#include "cpu/gather.h"
#include "cpu/loops.h"

namespace torch_polar::cpu::CPU_CAPABILITY {
namespace {

Form form_of(c10::ScalarType type, int64_t stride, bool is_output) {
  if (type == c10::kHalf && stride == sizeof(c10::Half)) return Form::kHalves;
  if (type != c10::kFloat || is_output) return Form::kDense;
  return stride == 2 * sizeof(float)   ? Form::kEverySecond
         : stride == 3 * sizeof(float) ? Form::kEveryThird
                                       : Form::kDense;
}

constexpr int64_t kBlock = 512;    // Numbers buffered at a time: all buffers fit the L1 cache.
constexpr int64_t kShortRow = 48;  // Rows shorter than this may be packed together.
// With a transposed operand, a block is a tile that fills much of the L2 cache. Memory is fast only
// when read in long runs, and here some runs are rows of the tile and some are columns.
constexpr int64_t kTileColumns = 1024;

// Cuts a loop of any layout into blocks for the dense loop. A tensor is `direct` if that loop can
// use its memory as it is; any other is gathered into a buffer, or scattered from one. An input is
// `constant` if each of its rows repeats one number, and then one vector is buffered for each row.
// Short rows may be `packed`: those of a block are laid end to end, and run as one.
template <class T>
class StridedLoop {
 public:
  StridedLoop(const Pointwise& job, char* const* data, const Dimension& columns,
              const Dimension& rows, const Dimension& layers)
      : job_(job),
        signature_(signature_of(job.op)),
        data_(data),
        columns_(columns),
        rows_(rows),
        layers_(layers) {
    block_.overwrites_input = block_.prefetches = false;
#ifdef POLAR_HAS_VECTORS
    block_.prefetches = isa::should_prefetch_stores();
#endif
    for (int k = 0; k < signature_.tensors; ++k) {
      block_.signs[k] = job.negated[k] ? -1 : 1;
      block_.forms[k] = Form::kDense;
      if (k < signature_.outputs)
        block_.overwrites_input |=
            std::count(data + signature_.outputs, data + signature_.tensors, data[k]) > 0;
    }
    choose_access();
    if (rows.size > 1 && columns.size < kShortRow && should_pack()) pack();
    choose_block();
  }

  void run() {
    for (int64_t layer = 0; layer < layers_.size; layer += block_layers_) {
      const int64_t depth = std::min(block_layers_, layers_.size - layer);
      for (int64_t row = 0; row < rows_.size; row += block_rows_) {
        const int64_t height = std::min(block_rows_, rows_.size - row);
        for (int64_t column = 0, length = 0; column < columns_.size; column += length) {
          // The last block must hold at least a vector, since padded_loop pads no Form but kDense.
          const int64_t left = columns_.size - column;
          length = left <= block_columns_
                       ? left
                       : block_columns_ - (left < block_columns_ + kLanes<T>)*kLanes<T>;
          run_block(column, row, layer, length, height, depth);
        }
      }
    }
  }

 private:
  static constexpr int64_t kPerLine = kLine / sizeof(T);

  int64_t width(int k) const { return signature_.is_complex[k] ? 2 : 1; }
  bool is_constant(int k) const { return block_.masks[k] == 0; }
  bool is_buffered(int k) const { return !is_direct_[k] && !is_constant(k); }

  template <class Test>
  bool any_tensor(Test test) const {
    for (int k = 0; k < signature_.tensors; ++k) {
      if (test(k)) return true;
    }
    return false;
  }

  // Makes constant each operand for all of whose tensors `repeats` holds.
  template <class Test>
  void find_constants(Test repeats) {
    std::fill_n(block_.masks, kMaxTensors, -1);
    for (int operand = signature_.operands - 1, last = signature_.tensors - 1; operand >= 0;
         --operand) {
      const int first = signature_.starts[operand];
      if (repeats(first) && repeats(last)) block_.masks[first] = block_.masks[last] = 0;
      last = first - 1;
    }
  }

  void choose_access() {
    find_constants([&](int k) { return columns_.strides[k] == 0; });
    const DenseLoop<T> versatile = columns_.size < kShortRow || block_.overwrites_input
                                       ? nullptr
                                       : loop_for<T, Forms::kAny>(job_.op);
    loop_ = kDenseLoops<T>[static_cast<int>(job_.op)];
    for (int k = 0; k < signature_.tensors; ++k) {
      is_direct_[k] = job_.types[k] == c10::CppTypeToScalarType<T>::value &&
                      (columns_.strides[k] == width(k) * int64_t{sizeof(T)} ||
                       (columns_.size == 1 && !is_constant(k)));
      if (versatile)
        block_.forms[k] = form_of(job_.types[k], columns_.strides[k], k < signature_.outputs);
      if (block_.forms[k] != Form::kDense) loop_ = versatile, is_direct_[k] = true;
    }
    if (!any_tensor([&](int k) { return block_.forms[k] != Form::kHalves; }))
      loop_ = loop_for<T, Forms::kAllHalves>(job_.op);
  }

  // Whether to pack short rows. That costs a copy of each broadcast operand; but unpacked, a row
  // that ends within a vector costs as much as if it filled that vector.
  bool should_pack() const {
    const bool is_ragged = columns_.size % kLanes<T> != 0;
    return columns_.size < std::max<int64_t>(kLanes<T>, 8) ||
           any_tensor([&](int k) { return is_buffered(k); }) ||
           (is_ragged && (block_.overwrites_input || !is_light(job_.op)));
  }

  void pack() {
    is_packed_ = true;
    // A block takes several layers if they fit, and a tensor must then run evenly through them too.
    const bool spans_layers = layers_.size > 1 && 2 * rows_.size * columns_.size <= kBlock;
    find_constants([&](int k) {
      return columns_.strides[k] == 0 && rows_.strides[k] == 0 &&
             !(spans_layers && layers_.strides[k] != 0);
    });
    for (int k = 0; k < signature_.tensors; ++k) {
      is_direct_[k] &= rows_.strides[k] == columns_.size * columns_.strides[k] &&
                       (!spans_layers || layers_.strides[k] == rows_.size * rows_.strides[k]);
    }
  }

  void choose_block() {
    for (int k = 0; k < signature_.tensors; ++k) buffers_[k] = small_buffers_[k];
    const auto is_transposed = [&](int k) {
      return !is_direct_[k] && rows_.strides[k] != 0 && rows_.strides[k] < columns_.strides[k];
    };
    if (!is_packed_ && rows_.size * columns_.size > kBlock && any_tensor(is_transposed))
      return choose_tile();
    const bool buffers_rows = is_packed_ || any_tensor([&](int k) { return is_buffered(k); });
    const bool buffers_constants = any_tensor(
        [&](int k) { return is_constant(k) && (rows_.strides[k] || layers_.strides[k]); });
    block_columns_ = buffers_rows ? std::min(columns_.size, kBlock) : columns_.size;
    block_rows_ = buffers_rows        ? kBlock / block_columns_
                  : buffers_constants ? kBlock / kLanes<T>
                                      : rows_.size * layers_.size;
    block_layers_ = std::max<int64_t>(block_rows_ / rows_.size, 1);
  }

  void choose_tile() {
    block_columns_ = std::min(columns_.size, kTileColumns);
    // Wide tensors are likelier to be outside the cache, and gain from longer runs down the
    // columns.
    block_rows_ = std::min(rows_.size, (2 * block_columns_ > kTileColumns ? 4 : 2) * kPerLine);
    block_layers_ = 1;
    // Rows that are an odd number of lines apart do not fall on the same sets of the cache.
    tile_pitch_ = ((block_columns_ + kPerLine - 1) / kPerLine | 1) * kPerLine;
    const auto lines = [&](int k) {
      return is_buffered(k) ? block_rows_ * tile_pitch_ * width(k) / kPerLine + 1 : 0;
    };
    int64_t total = 0;
    for (int k = 0; k < signature_.tensors; ++k) total += lines(k);
    // It is kept between calls, since the page faults of fresh memory would add a fifth.
    thread_local std::vector<Line> tiles;
    if (std::ssize(tiles) < total) tiles = std::vector<Line>(total);
    Line* next = tiles.data();
    for (int k = 0; k < signature_.tensors; next += lines(k++)) {
      if (is_buffered(k)) buffers_[k] = next->numbers;
    }
  }

  void run_block(int64_t column, int64_t row, int64_t layer, int64_t length, int64_t height,
                 int64_t depth) {
    for (int k = 0; k < signature_.tensors; ++k) {
      const int64_t row_stride = rows_.strides[k], layer_stride = layers_.strides[k];
      char* start =
          data_[k] + layer * layer_stride + row * row_stride + column * columns_.strides[k];
      if (is_direct_[k]) {
        block_.data[k] = start;
        block_.pitches[k] = row_stride;
        block_.layer_pitches[k] = layer_stride;
        continue;
      }
      // Rows that repeat are buffered only once, unless they are to be run as one.
      const bool is_spread = is_packed_ && !is_constant(k);
      const int64_t across = is_constant(k) ? kLanes<T> : length;
      const int64_t down = is_spread || row_stride ? height : 1,
                    deep = is_spread || layer_stride ? depth : 1;
      const int64_t gap = tile_pitch_ > 0 && !is_constant(k) ? tile_pitch_ - length : 0;
      const int64_t pitch = (across + gap) * width(k) * sizeof(T);
      block_.data[k] = reinterpret_cast<char*>(buffers_[k]);
      block_.pitches[k] = down > 1 ? pitch : 0;
      block_.layer_pitches[k] = deep > 1 ? down * pitch : 0;
      // A broadcast operand is often in its buffer already.
      std::optional<Block>& held = held_[k];
      if (held && held->data == start && held->columns == across && held->rows >= down &&
          held->layers >= deep)
        continue;
      held = {start, job_.types[k], width(k), across,       columns_.strides[k],
              down,  row_stride,    deep,     layer_stride, gap};
      if (k >= signature_.outputs) gather(*held, buffers_[k]);
    }
    if (is_packed_) length *= height * depth, height = depth = 1;
    padded_loop(signature_, loop_, block_, length, height, depth);
    for (int k = 0; k < signature_.outputs; ++k) {
      if (!is_direct_[k]) scatter(*held_[k], buffers_[k]);
    }
  }

  const Pointwise& job_;
  const Signature& signature_;
  char* const* data_;
  const Dimension &columns_, &rows_, &layers_;

  DenseLoop<T> loop_;
  Rows<T> block_;
  bool is_direct_[kMaxTensors], is_packed_ = false;
  int64_t block_columns_, block_rows_, block_layers_;
  std::optional<Block> held_[kMaxTensors];  // What each buffer holds.
  T* buffers_[kMaxTensors];
  // Room for kBlock complex numbers, or for a complex vector in each row of a tile.
  alignas(kLine) T small_buffers_[kMaxTensors][2 * std::max(kBlock, 4 * kPerLine * kLanes<T>) +
                                               2 * kGatherSlack];

  struct alignas(kLine) Line {
    T numbers[kPerLine];
  };
  int64_t tile_pitch_ = 0;  // 0 unless the blocks are tiles.
};

}  // namespace

void pointwise_loop(const Pointwise& job, char* const* data, const Dimension& columns,
                    const Dimension& rows, const Dimension& layers) {
  if (job.in_double) return StridedLoop<double>(job, data, columns, rows, layers).run();
  StridedLoop<float>(job, data, columns, rows, layers).run();
}

}  // namespace torch_polar::cpu::CPU_CAPABILITY
