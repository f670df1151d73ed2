#include "bindings/buffers.h"

#include "bindings/module.h"

namespace downslope {

std::optional<Storage> storage_of(Element element, bool is_double) {
  if (element == real_element(is_double)) return Storage::native;
  if (element == real_element(!is_double)) return Storage::other_real;
  if (element == Element::bfloat16) return Storage::bfloat16;
  if (element == Element::float16) return Storage::float16;
  return {};
}

std::optional<Buffer> buffer_of(const py::array& array, bool is_double) {
  std::optional<Storage> storage = storage_of(element_of(array), is_double);
  if (!is_aligned(array)) {
    storage = storage == Storage::native ? std::optional(Storage::unaligned) : std::nullopt;
  }
  if (!storage) return {};
  return Buffer{const_cast<void*>(array.data()), *storage};
}

Buffer buffer_of_codes(const py::array& codes, const py::array& scales) {
  if (codes.ndim() == 0 || !(codes.flags() & scales.flags() & py::array::c_style)) {
    throw py::value_error("codes and their scales must have rows, in C order");
  }
  const bool is_signed = element_of(codes) == Element::int8;
  const std::size_t size = codes.size(), rows = codes.ndim() == 1 ? 1 : codes.shape(0);
  const std::size_t width = size == 0 ? kBlock : size / rows;
  const std::size_t blocks = size / width * ((width + kBlock - 1) / kBlock);
  return {const_cast<void*>(readable(codes, is_signed ? Element::int8 : Element::uint8, size)),
          is_signed ? Storage::signed_codes : Storage::unsigned_codes,
          const_cast<void*>(readable(scales, Element::int16, blocks)), width};
}

Buffer buffer_with_master(const py::array& weights, const py::array& master) {
  const bool low_bits = element_of(weights) == Element::bfloat16;
  const std::size_t size = weights.size();
  return {
      const_cast<void*>(readable(weights, low_bits ? Element::bfloat16 : Element::float16, size)),
      low_bits ? Storage::bfloat16_with_low_bits : Storage::float16_with_master,
      const_cast<void*>(readable(master, low_bits ? Element::int16 : Element::float32, size))};
}

void bind_codecs(py::module_& module) {
  constexpr auto buffer_of_pair = [](const py::array& values, const py::array& extra) {
    return values.itemsize() == 1 ? buffer_of_codes(values, extra)
                                  : buffer_with_master(values, extra);
  };
  module.def("address_of", [](const py::array& array) { return Extent(array).begin; });
  module.attr("CODE_BLOCK") = kBlock;
  module.def("decode", [=](const py::array& values, const py::array& extra) {
    const Buffer buffer = buffer_of_pair(values, extra);
    py::array floats = Layout(values).allocate();
    step_kernels().decode(buffer, values.size(), static_cast<float*>(floats.mutable_data()));
    return floats;
  });
  module.def("encode", [=](const py::array& floats, py::array values, py::array extra) {
    const Buffer buffer = buffer_of_pair(values, extra);
    if (!values.writeable() || !extra.writeable()) throw py::value_error("an array is read-only");
    const void* const data = readable(floats, Element::float32, values.size());
    step_kernels().encode(buffer, values.size(), static_cast<const float*>(data));
  });
}

}  // namespace downslope
