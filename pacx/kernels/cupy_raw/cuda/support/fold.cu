// The adjoint of pad.cu:  picture[n,c,i] = sum of padded[n,c,p] over the p that read i
//
// One thread writes each element.
#include "border.cuh"

// Calls f(p) for each such p along an axis. Only near an edge can there be several.
template <class F> DEVICE void for_each_copy(const CellAxis& axis, int i, F f) {
  const int pad = int(axis.pad), inputs = int(axis.inputs);
  f(i + pad);
  if (BORDER == ZEROS || (i > pad && i < inputs - 1 - pad)) return;
  ROLLED for (int step = 0; step < 2 * pad; ++step) {
    const int position = step < pad ? step - pad : step - pad + inputs;
    if (axis.source(position) == i) f(position + pad);
  }
}

KERNEL fold(Cells cells, Order order, Image<const Stored> padded, Image<Stored> picture) {
  const Element element(order, picture.size);
  if (element.item >= Index(cells.batch)) return;
  Real sum = 0;
  for_each_copy(cells.axes[0], element.at.z, [&](int z) {
    for_each_copy(cells.axes[1], element.at.y, [&](int y) {
      for_each_copy(cells.axes[2], element.at.x, [&](int x) {
        sum += widen(padded(element.item, element.channel, {z, y, x}));
      });
    });
  });
  narrow(sum, picture(element.item, element.channel, element.at));
}
