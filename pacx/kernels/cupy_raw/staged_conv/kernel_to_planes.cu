// A given K, laid out by site and rounded to the factors' type. It is zero where the tap or the
// output is absent, whatever the caller had there. A thread writes one depth of a site's taps.
#include "kernel_arrays.cuh"

KERNEL kernel_to_planes(Field batch, Field input_slices, GivenTaps<const float> kernel,
                        KernelPlanes<Stored> result) {
  Index item = block_index() * THREADS + threadIdx.x;
  const int x = take(item, result.pitch), y = take(item, result.rows);
  const int depth = take(item, WINDOW.z), slice = VOLUME ? take(item, result.slices) : 0;
  const WindowSlice part = {int(take(item, result.heads)), slice, depth};
  if (item >= Index(batch) || !below(input_slice(slice, depth), input_slices)) return;

  const float* first = kernel.first(item, part, {y, x});
  Stored* to = result.at(item, part, 0, {y, x});
  constexpr int AT_ONCE = TAP_COUNT > 81 ? WINDOW.x : TAP_COUNT;  // loads in flight
  UNROLL for (int done = 0; done < TAP_COUNT; done += AT_ONCE) {
    Stored values[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const Pixel tap = tap_of(done + i);
      const float* from = advanced(first, kernel.offset(tap.y, tap.x));
      narrow(kernel.is_present({y, x}, tap.y, tap.x) ? load_global<float>(from) : 0, values[i]);
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      store_global(advanced(to, result.plane(), done + i), values[i]);
  }
}
