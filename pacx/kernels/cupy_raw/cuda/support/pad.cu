// A picture with its border written out:  padded[n,c,p] = picture[n,c,source(p - pad)]
//
// Where there is no source it is `fill`. One thread writes each element.
#include "border.cuh"

KERNEL pad(Cells cells, Order order, Image<const Stored> picture, double fill,
           Image<Stored> padded) {
  const Element element(order, padded.size);
  if (element.item >= Index(cells.batch)) return;
  const Point source =
      cells.source(per_axis([&](int a) { return element.at[a] - int(cells.axes[a].pad); }));
  Stored& cell = padded(element.item, element.channel, element.at);
  if (is_cell(source)) cell = picture(element.item, element.channel, source);
  else narrow(Real(fill), cell);
}
