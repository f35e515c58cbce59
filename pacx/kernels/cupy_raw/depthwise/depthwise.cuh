// What both kernels of this family share. On each axis, tap t of a kernel's own position p reads
//
//     (p * STRIDE + t * DILATION - pad) / UP
//
// of the source, and is absent where that is fractional or outside. No axis has both a dilation
// and a STRIDE or an UP. In an ADJOINT kernel own positions are inputs, the source is grad_y, and
// the taps run backwards.
//
// A block owns a tile of one plane, and a thread OWN_ROWS rows of one column. It takes a column of
// taps at a time, so that its rows share their loads. Where the threads cover the tile several
// times, each such slice takes some of the groups. A group is GROUP_SOURCES channels of the source
// and the GROUP_OWNS that they meet: one of each in pooling and in a depthwise convolution.
#pragma once
#include "../common/picture_patch.cuh"

#ifndef PLANNED
constexpr Point STRIDE = {1, 1, 1}, UP = {1, 1, 1};
constexpr bool ADJOINT = false;
constexpr int ROW_LEAD = 0;         // -pad modulo UP, down the rows
constexpr Point PART = {1, 7, 7};   // the taps whose sources a patch holds
constexpr int OWN_ROWS = 7;         // a multiple of UP.y
constexpr int TILE_STRIPS = 4, TILE_SLICES = 1;
constexpr int STEP_GROUPS = 16;     // in a patch
constexpr int GROUP_SOURCES = 1, GROUP_OWNS = 1;
constexpr int SOURCE_ACCESS = 2, OWN_ACCESS = 2;  // see picture.cuh
constexpr int ROW_RUN = 4;          // elements of a row that a wide copy moves
constexpr int SOURCE_COLUMNS = 40, SOURCE_PITCH = 40;
constexpr bool FILTERED = true;     // there is a W
constexpr bool ONE_FILTER = false;  // that all channels share, as pooling's `w`
constexpr bool SOURCES_FIRST = false;  // a group's filters lie as [source][own], not [own][source]
constexpr int SHARED_BYTES = 91648;
#endif

constexpr int TILE_ROWS = TILE_STRIPS * OWN_ROWS;
constexpr int PAIRS = GROUP_SOURCES * GROUP_OWNS, FILTER_TAPS = WINDOW.z * TAP_COUNT;

// For own row r and tap row y, both counted from a multiple of UP.y.
constexpr bool is_whole(int r, int y) { return (r * STRIDE.y + y + ROW_LEAD) % UP.y == 0; }
constexpr int source_row(int r, int y) { return (r * STRIDE.y + y + ROW_LEAD) / UP.y; }
constexpr int THREAD_SOURCE_ROWS = source_row(OWN_ROWS - 1, PART.y - 1) + 1;

using SourcePatch =
    PicturePatch<Stored, SOURCE_ACCESS, STEP_GROUPS * GROUP_SOURCES,
                 source_row(TILE_ROWS - 1, PART.y - 1) + 1, SOURCE_COLUMNS, SOURCE_PITCH, ROW_RUN>;
using OwnPatch = PicturePatch<Result, OWN_ACCESS, STEP_GROUPS * GROUP_OWNS, TILE_ROWS, TILE_WIDTH,
                              TILE_WIDTH, ROW_RUN>;
// The groups that one load from a patch serves. If several, each has one channel.
constexpr int AT_ONCE = SourcePatch::PLANE_DEPTH;

// AT_ONCE channels of a patch's pixel. Half ones stay two to a register until they are used.
template <class Patch> struct Channels {
  static constexpr bool IN_PAIRS = AT_ONCE == 8 && Patch::INTERLEAVED;
  using Values = typename Either<IN_PAIRS, Packet<Word, 4>, Packet<Stored, AT_ONCE>>::Type;
  Values values;

  DEVICE void load(const Patch& patch, int first, int row, int column) {
    if constexpr (IN_PAIRS) values = load_shared<Values>(patch.at(first, row, column));
    else values = patch.template channels<AT_ONCE>(first, row, column);
  }
  DEVICE float operator[](int c) const {
    if constexpr (IN_PAIRS) return widen_half<Stored>(values[c / 2], c % 2);
    else return widen(values[c]);
  }
};

DEVICE int first_row() { return strip() % TILE_STRIPS * OWN_ROWS; }
DEVICE int first_source_row() { return strip() % TILE_STRIPS * (OWN_ROWS * STRIDE.y / UP.y); }
DEVICE int slice() { return strip() / TILE_STRIPS % TILE_SLICES; }

DEVICE int modulo(int value, int size) { return (value % size + size) % size; }

// The place of a filter among those of W, counted from some group's first.
DEVICE int filter_of(int group, int source, int own) {
  return group * PAIRS + (SOURCES_FIRST ? source * GROUP_OWNS + own : own * GROUP_SOURCES + source);
}

template <class T> DEVICE Picture<T> plane_of(const Image<T>& image, int z) {
  return {image.data + z * image.stride[0], image.item, image.channel, image.stride[1],
          image.stride[2], image.size[1], image.size[2]};
}

struct Sizes {
  Field groups;  // of one head
  Field shares;  // the blocks among which a head's work on one tile is shared out
  Field own[3], source[3], pad[3];
  double scale;  // pooling's `w`, if that is one number
};

// What this block and this thread own.
struct Place : TilePlace {
  const Sizes& sizes;
  Index head;
  int z;
  Pixel p;   // the thread's first position
  int rows;  // of its positions, that lie in the picture

  DEVICE Place(const Tiles& tiles, const Sizes& sizes)
      : TilePlace(tiles, TILE_ROWS), sizes(sizes), head(share) {
    share = take(head, sizes.shares);
    z = RANK == 3 ? take(item, sizes.own[0]) : 0;
    p = pixel(first_row(), own_column());
    rows = below(p.x, sizes.own[2]) ? min(rows_left - first_row(), OWN_ROWS) : 0;
  }
};

// A PART of the window, and where the tile's sources for it lie.
struct Part {
  const Place& place;
  Point first;  // tap
  int z;
  bool is_whole_plane, has_plane;
  Pixel corner;  // of the patch
  int lead;      // a patch starts at a whole source, and a wide copy at a multiple of ROW_RUN

  DEVICE Part(const Place& place, Point first) : place(place), first(first) {
    const Point tile = {place.z, place.corner.y, place.corner.x};
    const Point start = per_axis([&](int a) {
      return tile[a] * STRIDE[a] + first[a] * DILATION[a] - int(place.sizes.pad[a]);
    });
    z = RANK == 3 ? start.z / UP.z : 0;
    is_whole_plane = start.z % UP.z == 0;
    has_plane = RANK < 3 || (is_whole_plane && below(z, place.sizes.source[0]));
    lead = modulo(start.x, UP.x * (SOURCE_ACCESS == WIDE ? ROW_RUN : 1));
    corner = {(start.y - ROW_LEAD) / UP.y, (start.x - lead) / UP.x};
  }

  // Starts to copy the sources of `count` groups.
  DEVICE void fetch(const SourcePatch& patch, const Image<const Stored>& source,
                    const Image<const float>& mask, Index first_group, int count) const {
    const Picture<const Stored> plane = plane_of(source, has_plane ? z : 0);
    const Picture<const float> mask_plane = plane_of(mask, has_plane ? z : 0);
    const Index channel = first_group * GROUP_SOURCES;
    const int channels = has_plane ? count * GROUP_SOURCES : 0;
    if constexpr (ADJOINT) patch.fetch(plane, place.item, channel, channels, corner);
    else patch.fetch_inputs(plane, place.item, channel, channels, corner, &mask_plane);
  }
};

// Column x of a part's taps, at the thread's positions.
struct TapColumn {
  static constexpr bool HAS_BORDER = BORDER != ABSENT && !ADJOINT;  // so no tap is absent
  const Part& part;
  int x;
  int column;      // of its sources in the patch
  Pixel source;    // the first of them, in the picture
  bool is_whole_column, is_present;

  DEVICE TapColumn(const Part& part, int x) : part(part), x(x) {
    const unsigned offset = own_column() * STRIDE.x + x * TAP_COLUMNS + part.lead;
    column = offset / UP.x;
    source = {part.corner.y + first_source_row() * DILATION.y,
              part.corner.x + column + x * (DILATION.x - TAP_COLUMNS)};
    is_whole_column = offset % UP.x == 0;
    is_present = is_whole_column & part.has_plane &
                 (HAS_BORDER || below(source.x, part.place.sizes.source[2]));
  }

  // Whether a whole tap's source lies in a row of the picture.
  DEVICE bool has_row(int r, int y) const {
    const int row = source.y + source_row(r, y) * DILATION.y;
    return HAS_BORDER || below(row, part.place.sizes.source[1]);
  }

  // Where K or its gradient has tap row y of own row r. A row beyond the picture stands for the
  // last one in it.
  template <class T> DEVICE T* in(const Stack<T>& stack, int r, int y) const {
    const Place& place = part.place;
    const Field(&outputs)[3] = ADJOINT ? place.sizes.source : place.sizes.own;
    const Point q = ADJOINT ? Point{part.z, source.y, source.x}
                            : Point{place.z, place.p.y, place.p.x};
    const int down = (ADJOINT ? source_row(r, y) : min(r, place.rows - 1)) * DILATION.y;
    const Point own_tap = {part.first.z, part.first.y + y, part.first.x + x};
    const Point t = per_axis([&](int a) {
      const int tap = ADJOINT ? WINDOW[a] - 1 - own_tap[a] : own_tap[a];
      const int output = q[a] + (a == 1) * down;
      return (a ? listed_tap<PRIVATE_STACKS>(a - 1, tap, output, outputs[a]) : tap) / PACKING[a];
    });
    T* top = stack.data + (place.item * stack.item + place.head * stack.head) +
             (q.z * stack.stride[0] + q.y * stack.stride[1] + q.x * stack.stride[2]) +
             (t.z * stack.tap[0] + t.x * stack.tap[2]);
    return in_global(plus(plus(top, down * Index(stack.stride[1])), t.y * Index(stack.tap[1])));
  }
};

// A part of the filters of STEP_GROUPS groups, in shared memory, as [filter][tap x][tap y].
struct Filters {
  static constexpr int HEIGHT = rounded_up(PART.y, 4);  // so that a column is whole vectors
  static constexpr int COUNT = FILTERED * STEP_GROUPS * PAIRS * PART.x * HEIGHT;
  static constexpr int BYTES = COUNT * sizeof(float);
  char* memory;

  // The four rows of one vector share their load.
  DEVICE float operator()(int filter, int x, int y) const {
    const float* column = reinterpret_cast<float*>(memory) + (filter * PART.x + x) * HEIGHT;
    return load_shared<Packet<float, 4>>(column + y / 4 * 4)[y % 4];
  }

  // Starts to copy those of `count` groups.
  DEVICE void fetch(const float* weight, Index first_group, int count, Point first) const {
    ROLLED for (unsigned i = threadIdx.x; i < COUNT; i += THREADS) {
      const int filter = i / HEIGHT / PART.x;
      const Point tap = {first.z, first.y + int(i % HEIGHT), first.x + int(i / HEIGHT % PART.x)};
      const int t = ADJOINT ? FILTER_TAPS - 1 - flatten(tap, WINDOW) : flatten(tap, WINDOW);
      const Index start = ONE_FILTER ? 0 : (first_group * PAIRS + filter) * FILTER_TAPS;
      copy_async<4>(reinterpret_cast<float*>(memory) + i, plus(weight, start + t),
                    (tap.y < WINDOW.y) & (tap.x < WINDOW.x) & (filter < count * PAIRS));
    }
  }
};
