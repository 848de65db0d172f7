#pragma once

// Where the windows of a convolution or pool lie in the input. There are always three spatial
// axes, DepthAxis, HeightAxis and WidthAxis; those that the operator lacks have size 1. An axis's
// kPitch, and kBatchPitch, are strides of the input.

constexpr int kTaps = DepthAxis::kWindow * HeightAxis::kWindow * WidthAxis::kWindow;

/// A place in the input, or a distance between two.
struct Point {
  index_t depth;
  index_t height;
  index_t width;
  index_t offset;
};

INLINE Point point_at(index_t depth, index_t height, index_t width) {
  return {depth, height, width,
          depth * DepthAxis::kPitch + height * HeightAxis::kPitch + width * WidthAxis::kPitch};
}

template <class Axis>
INLINE index_t take_origin(count_t& position) {
  const index_t coordinate = position % Axis::kOutput;
  position /= Axis::kOutput;
  return coordinate * Axis::kStride - Axis::kBefore;
}

/// The first corner of the window that gives a row of the output.
INLINE Point window_origin(count_t row) {
  const index_t width = take_origin<WidthAxis>(row);
  const index_t height = take_origin<HeightAxis>(row);
  const index_t depth = take_origin<DepthAxis>(row);
  Point origin = point_at(depth, height, width);
  origin.offset += index_t(row) * kBatchPitch;
  return origin;
}

/// How far a tap, which is less than kTaps, lies from that corner.
INLINE Point tap_distance(uint32 tap) {
  const uint32 line = tap / WidthAxis::kWindow;
  const uint32 plane = DepthAxis::kWindow == 1 ? 0 : line / HeightAxis::kWindow;
  return point_at(plane * DepthAxis::kDilation, line % HeightAxis::kWindow * HeightAxis::kDilation,
                  tap % WidthAxis::kWindow * WidthAxis::kDilation);
}

template <class Axis>
INLINE bool is_inside(index_t coordinate) {
  return !Axis::kPadded || count_t(coordinate) < count_t(Axis::kInput);
}

INLINE bool is_inside(const Point& origin, const Point& tap) {
  return is_inside<DepthAxis>(origin.depth + tap.depth) &
         is_inside<HeightAxis>(origin.height + tap.height) &
         is_inside<WidthAxis>(origin.width + tap.width);
}
