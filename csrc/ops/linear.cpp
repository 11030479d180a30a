#include <algorithm>

#include "../ops.h"

namespace tokenleap::ops {

void linear(Frame& frame, int x_register, const std::vector<Matrix>& matrices, const std::vector<int>& outs) {
  require(!matrices.empty() && matrices.size() == outs.size(), "linear: one output a matrix");
  const Register& x = frame[x_register];
  const FormatInfo* info = matrices[0].shape.info;
  int tiles = 0;
  for (size_t m = 0; m < matrices.size(); ++m) {
    require(matrices[m].shape.inputs == x.width && matrices[m].shape.info == info, "linear: widths or formats differ");
    frame[outs[m]].resize(x.rows, matrices[m].shape.outputs);
    tiles += matrices[m].shape.tiles();
  }
  if (x.rows == 0) return;

  Machine& machine = frame.machine;
  const FormatKernels& kernels = machine.kernels.formats[int(info->format)];
  const size_t groups = x.width / kGroup;
  const int panel = groups * kPanel * sizeof(Activation) > 256 << 10 ? kPanel / 2 : kPanel;  // half of a small L2
  Activation* activations = machine.activations.reserve<Activation>(x.rows * groups);
  if (kernels.quantize_row) {
    // Four rows fill whole cache lines, so threads share none.
    frame.for_rows((x.rows + 3) / 4, 4 * x.width, [&](int four) {
      for (int row = 4 * four; row < std::min(x.rows, 4 * four + 4); ++row) {
        const int first = row / panel * panel;
        kernels.quantize_row(x.row(row), x.width, activations + first * groups + (row - first),
                             std::min(panel, x.rows - first));
      }
    });
  }

  for (int first = 0; first < x.rows; first += panel) {
    machine.pool.run(tiles, [&](int tile, int) {
      size_t m = 0;
      while (tile >= matrices[m].shape.tiles()) tile -= matrices[m++].shape.tiles();
      const Register& out = frame[outs[m]];
      kernels.multiply({matrices[m].tile(tile), x.width, std::min(panel, x.rows - first), activations + first * groups,
                        x.row(first), x.stride, out.row(first) + tile * kTile, out.stride});
    });
  }
}

void embed(Frame& frame, Matrix table, int ids_register, int out_register) {
  const std::vector<int32_t>& ids = frame[ids_register].ids;
  for (int id : ids) require(id >= 0 && id < table.shape.outputs, "embed: no such row");
  const Register& out = frame[out_register].resize(ids.size(), table.shape.inputs);
  const auto read_row = frame.machine.kernels.formats[int(table.shape.info->format)].read_row;
  frame.for_rows(out.rows, out.width,
                 [&](int row) { read_row(table.tile(ids[row] / kTile), ids[row] % kTile, out.width, out.row(row)); });
}

}  // namespace tokenleap::ops
