#include "bindings/tensors.h"

#include <utility>

#include "bindings/module.h"

namespace downslope {
namespace {

struct ExchangeInterface {
  std::uint32_t major, minor;
  void* unused[4];  // An older interface, and three functions that own memory.
  int (*view)(void* object, Tensor* out);
};

constexpr int kCpu = 1, kFloat = 2, kBfloat = 4;

const ExchangeInterface* interface_of(py::handle type) {
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* const found =
      static_cast<ExchangeInterface*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return found->major == 1 && found->view ? found : nullptr;
}

// Changes whenever one of the tensors moves, or changes its dtype, shape or strides.
py::bytes fingerprint(const py::list& tensors) {
  std::vector<std::int64_t> facts;
  facts.reserve(6 * tensors.size());
  for (const py::handle object : tensors) {
    const Tensor t = tensor_of(object).value_or(Tensor{});
    facts.push_back(reinterpret_cast<std::intptr_t>(t.data) + t.byte_offset);
    facts.push_back(t.ndim << 16 | t.type_code << 8 | t.bits);
    for (int axis = 0; axis < t.ndim; ++axis) {
      facts.push_back(t.shape[axis]);
      facts.push_back(t.strides[axis]);
    }
  }
  return {reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(facts[0])};
}

}  // namespace

std::optional<Tensor> tensor_of(py::handle object) {
  // The last type is kept, and kept alive, since the lookup costs more than all the rest.
  static py::handle type;
  static const ExchangeInterface* exchange;
  if (const py::handle own = py::type::handle_of(object); !own.is(type)) {
    exchange = interface_of(own);
    std::exchange(type, own.inc_ref()).dec_ref();
  }
  if (!exchange) return {};
  Tensor tensor;
  if (exchange->view(object.ptr(), &tensor) != 0) return PyErr_Clear(), std::nullopt;
  return tensor.ndim == 0 || tensor.strides ? std::optional(tensor) : std::nullopt;
}

void* data_if_like(const Tensor& tensor, const Layout& layout) {
  const bool narrow = layout.element() == Element::bfloat16;
  const int bits = narrow ? 16 : layout.element() == Element::float64 ? 64 : 32;
  bool same = tensor.device_type == kCpu && tensor.type_code == (narrow ? kBfloat : kFloat) &&
              tensor.bits == bits && tensor.lanes == 1 &&
              std::size_t(tensor.ndim) == layout.shape().size();
  std::int64_t stride = 1;
  for (int k = 0; same && k < tensor.ndim; ++k) {
    const int axis = layout.c_order() ? tensor.ndim - 1 - k : k;
    same = tensor.shape[axis] == layout.shape()[axis] && tensor.strides[axis] == stride;
    stride *= tensor.shape[axis];
  }
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
  return same && tensor.data && address % (bits / 8) == 0 ? reinterpret_cast<void*>(address)
                                                          : nullptr;
}

void bind_tensors(py::module_& module) { module.def("fingerprint", &fingerprint); }

}  // namespace downslope
