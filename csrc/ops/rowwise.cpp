#include <algorithm>
#include <cmath>

#include "../ops.h"

namespace tokenleap::ops {

void rms_norm(Frame& frame, int x_register, int weight_register, float epsilon, int out_register) {
  const Register &x = frame[x_register], &weight = frame[weight_register];
  require(weight.rows == 1 && weight.width > 0 && x.width % weight.width == 0, "rms_norm: bad shape");
  const Register& out = frame[out_register].resize(x.rows, x.width);
  frame.for_rows(x.rows, x.width, [&](int row) {
    for (int i = 0; i < x.width; i += weight.width) {
      frame.machine.kernels.rms_norm(x.row(row) + i, weight.data, epsilon, weight.width, out.row(row) + i);
    }
  });
}

void angles(Frame& frame, int positions_register, int frequencies_register, float gain, int out_register) {
  const std::vector<int32_t>& positions = frame[positions_register].ids;
  const Register& frequencies = frame[frequencies_register];
  require(frequencies.rows == 1, "angles: bad shape");
  const int pairs = frequencies.width;
  const Register& out = frame[out_register].resize(positions.size(), 2 * pairs);
  for (int row = 0; row < out.rows; ++row) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = float(positions[row]) * frequencies.data[i];
      out.row(row)[i] = gain * std::cos(angle);
      out.row(row)[pairs + i] = gain * std::sin(angle);
    }
  }
}

void rotate(Frame& frame, int x_register, int angles_register, int head_dim, int out_register) {
  const Register &x = frame[x_register], &angles = frame[angles_register];
  require(head_dim > 0 && x.width % head_dim == 0 && angles.width <= head_dim && angles.rows == x.rows,
          "rotate: bad shape");
  const Register& out = frame[out_register].resize(x.rows, x.width);
  frame.for_rows(x.rows, x.width, [&](int row) {
    frame.machine.kernels.rotate(x.row(row), angles.row(row), angles.width / 2, head_dim, x.width / head_dim,
                                 out.row(row));
  });
}

void add(Frame& frame, int a_register, int b_register, int out_register) {
  const Register &a = frame[a_register], &b = frame[b_register];
  require(a.width == b.width && (a.rows == b.rows || b.rows == 1), "add: bad shape");
  const Register& out = frame[out_register].resize(a.rows, a.width);
  frame.for_rows(a.rows, a.width, [&](int row) {
    frame.machine.kernels.add(a.row(row), b.row(b.rows == 1 ? 0 : row), a.width, out.row(row));
  });
}

void silu_gate(Frame& frame, int gate_register, int up_register, int out_register) {
  const Register &gate = frame[gate_register], &up = frame[up_register];
  require(gate.width == up.width && gate.rows == up.rows, "silu_gate: bad shape");
  const Register& out = frame[out_register].resize(gate.rows, gate.width);
  frame.for_rows(gate.rows, gate.width, [&](int row) {
    frame.machine.kernels.silu_gate(gate.row(row), up.row(row), gate.width, out.row(row));
  });
}

void gather(Frame& frame, int x_register, int ids_register, int out_register) {
  const Register& x = frame[x_register];
  const std::vector<int32_t>& ids = frame[ids_register].ids;
  const Register& out = frame[out_register].resize(ids.size(), x.width);
  for (int row = 0; row < out.rows; ++row) {
    require(ids[row] >= 0 && ids[row] < x.rows, "gather: no such row");
    std::copy_n(x.row(ids[row]), x.width, out.row(row));
  }
}

}  // namespace tokenleap::ops
