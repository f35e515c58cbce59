// A dense convolution's gradient to W, as a matrix product that sums over pixels:
//
//     grad_W[o,c,t] = sum(n,q) grad_y[n,o,q] * (K[n,h(c),t,q] * x[n,c,i(q,t)])
//
// Rows are output channels. A warp's columns are SLAB input channels of one tap. The pixels are
// shared among `splits` blocks, each of which writes its own copy of grad_W for sum_rows. A tap
// is whole in only one phase, so each element of a copy has one writer.
#include "dense.cuh"

// Sums leave the registers after so many steps: a longer running sum would lose digits.
constexpr int RUN_STEPS = 128;

struct WeightCopies {
  Real* data;
  Field copy, group, output, input;  // strides
};

KERNEL conv_grad_weight(Extent extent, Field column_tiles, Field splits, Field steps,
                        Image<const Stored> x, Image<const Real> mask, Stack<const Real> kernel,
                        Image<const Stored> grad_y, WeightCopies copies) {
  Index block = block_index();
  const Index first_strip = take(block, column_tiles) * WARPS;
  const Index row = take(block, ROW_TILES) * HEIGHT, group = take(block, GROUPS);
  const Point residue = take(block, extent.residues);
  const Phase phase(extent, residue);
  const Index split = block, taps = phase.count.volume(), strips = taps * SLABS;
  if (split >= Index(splits) || first_strip >= strips) return;

  const bool busy = first_strip + warp() < strips;
  const Index slab = (first_strip + warp()) / taps;
  const Point u = unflatten((first_strip + warp()) % taps, phase.count);
  const int outputs = share_of(OUTPUTS, row, HEIGHT);
  const int share = HEIGHT / WARPS, first_row = warp() * share;  // of grad_y, for this warp to load
  const int loaded = OUTPUTS % HEIGHT == 0 ? share : outputs - first_row;

  const Index input = slab * SLAB + lane();
  const int count = busy && lane() < SLAB && input < INPUTS ? outputs : 0;
  const Index offset = split * Index(copies.copy) + group * Index(copies.group) +
                       input * Index(copies.input) + flatten(phase.tap(u), WINDOW);

  ROLLED for (Index done = 0; done < Index(steps); done += RUN_STEPS) {
    Strip<Stored, MAX_HEIGHT / WARPS> grad;
    AdaptedStrip strip;
    Product product;
    product.run(
        at_most(RUN_STEPS, steps - done),
        [&](Index step) {
          Pixel pixel(extent, residue, (split * Index(steps) + done + step) * WARP + lane());
          const Index first = group * OUTPUTS + row + first_row;
          grad.fetch(grad_y, pixel.item, first, pixel.position, pixel.inside ? loaded : 0, share);
          pixel.inside &= busy;
          strip.fetch(extent, phase, x, mask, kernel, pixel, u, group, slab);
        },
        [&] {
          UNROLL for (int o = 0; o < share; ++o)
            convert(grad[o], row_tile()[(first_row + o) * LINE + lane()]);
          // Columns past SLAB hold anything, and so do their sums, which are dropped.
          UNROLL for (int c = 0; c < SLAB; ++c)
            convert(strip[c], column_tile()[c * LINE + lane()]);
        },
        [](Index) {}, SLAB);
    Real* const copy = copies.data + offset + opaque_zero();
    product.drain([&](int o, const Real* sums) {
      Real* result = copy + (row + o) * Index(copies.output);
      UNROLL for (int i = 0; i < PIECE; ++i, result += copies.output)
        if (o + i < count) write(*result, sums[i], done > 0);
    });
  }
}
