// The guide's gradient, where kernel_to_planes made K. The slopes E are K * grad_K, and lie at the
// site of x that their tap reads. A pixel p meets the pixel p + u in two roles: as the center of
// tap u, and as the neighbour in that pixel's tap -u.
//
//     grad[c,p] = sum(u) (E[u,p] + E[-u,p+u]) * (guide[c,p+u] - guide[c,p]) / sigma[c]^2
//
// A thread writes four channels of one row of a site. adapt_tiled_grad.cu, which knows every
// affinity, takes only pictures with no stride.
#include "plain_guide.cuh"

// Along one axis, one of the two taps that join pixel p to the pixel that is `offset` taps from the
// window's start. Role 0 is the center's.
struct Join {
  int tap, other, output;  // the output is negative if the tap is absent

  DEVICE Join(int axis, int role, int offset, int p, Field pixels, Field outputs)
      : tap(role ? WINDOW[axis] - 1 - offset : offset),
        other(p + (offset - MIDDLE[axis]) * DILATION[axis]) {
    const int scaled = p - (role ? tap : MIDDLE[axis]) * DILATION[axis] + PAD[axis];
    const int q = scaled / STRIDE[axis];
    output = (q * STRIDE[axis] == scaled) & (q < int(outputs)) & below(other, pixels) ? q : -1;
  }
};

constexpr int own_phase(int role, int t) {
  return column_phase(role ? WINDOW.x - 1 - t : MIDDLE.x);
}

KERNEL plain_guide_grad(Extent outputs, PlainGuide guide, KernelPlanes<const Stored> slopes,
                        Volume<float> result) {
  constexpr bool CHANNELS_FASTEST = GUIDE_ACCESS > 1;
  Index item = block_index() * THREADS + threadIdx.x;
  int first = CHANNELS_FASTEST ? 4 * take(item, GUIDE_VECTORS) : 0;
  const int site = take(item, slopes.pitch), y = take(item, result.rows);
  if (!CHANNELS_FASTEST) first = 4 * take(item, GUIDE_VECTORS);
  const int z = VOLUME ? take(item, result.slices) : 0;
  if (item >= Index(outputs.batch)) return;

  GuideVector own[STRIDE.x], sums[STRIDE.x] = {};  // by column phase
  UNROLL for (int p = 0; p < STRIDE.x; ++p)
    own[p] = guide.load(item, first, {z, y, pixel_of<STRIDE.x>(site, p)});

  int columns[2][WINDOW.x];  // each Join's output
  UNROLL for (int t = 0; t < WINDOW.x; ++t) UNROLL for (int role = 0; role < 2; ++role) {
    const int x = pixel_of<STRIDE.x>(site, own_phase(role, t));
    columns[role][t] = pinned(Join(2, role, t, x, result.columns, outputs.columns).output);
  }

  ROLLED for (int depth = 0; depth < WINDOW.z; ++depth) {
    const Join slices[] = {{0, 0, depth, z, result.slices, outputs.slices},
                           {0, 1, depth, z, result.slices, outputs.slices}};
    const Stored* planes[2];
    UNROLL for (int role = 0; role < 2; ++role)
      planes[role] = slopes.at(item, {0, slices[role].output, slices[role].tap}, 0, {0, site});
#pragma unroll UNROLLED_TAP_ROWS
    for (int u = 0; u < WINDOW.y; ++u) {
      float carried[WINDOW.x];  // with no stride along the row, both roles meet the same pixels
      UNROLL for (int role = 0; role < 2; ++role) {
        const Join row(1, role, u, y, result.rows, outputs.rows);
        const int absent = VOLUME ? row.output | slices[role].output : row.output;
        if (STRIDE.x > 1 && absent < 0) continue;
        const int within = site_of(role ? y : row.other, STRIDE.y) * int(slopes.pitch);
        const Stored* line = advanced(planes[role], row.tap * WINDOW.x * slopes.plane() + within);
        UNROLL for (int t = 0; t < WINDOW.x; ++t) {
          const int away = role ? 0 : column_reach(t) - column_reach(MIDDLE.x);
          const Stored* from = advanced(line, slopes.plane(), role ? WINDOW.x - 1 - t : t) + away;
          const Word bits = (absent | columns[role][t]) >= 0 ? load_bits(from) : 0;
          float slope = value_in<Stored>(&bits, 0);
          if (STRIDE.x == 1) slope = carried[t] = role ? carried[t] + slope : slope;
          if (STRIDE.x == 1 && role == 0) continue;
          const int p = own_phase(role, t);
          const int x = pixel_of<STRIDE.x>(site, p) + (t - MIDDLE.x) * DILATION.x;
          const GuideVector other = guide.load(item, first, {slices[0].other, row.other, x});
          UNROLL for (int c = 0; c < GUIDE_LENGTH; ++c)  // what has no weight may be infinite
            if (slope != 0) sums[p][c] = fmaf(slope, other[c] - own[p][c], sums[p][c]);
        }
      }
    }
  }

  UNROLL for (int c = 0; c < GUIDE_LENGTH; ++c) {
    const float scale = guide.inverse_sigma(first + c);
    UNROLL for (int p = 0; p < STRIDE.x; ++p) {
      const Pixel pixel = {y, pixel_of<STRIDE.x>(site, p)};
      if (first + c < GUIDES && result.holds(pixel))
        result.at(item, first + c, pixel)[z * result.slice] = sums[p][c] * scale * scale;
    }
  }
}
