// The loss kernels. Python has already brought the arrays to one dtype and order.
#include "bindings/arrays.h"
#include "bindings/module.h"
#include "kernels/loss_api.h"

namespace downslope {
namespace {

Examples examples_of(const py::array& targets, const py::array& predictions,
                     const py::object& weights, bool class_numbers) {
  const bool is_double = element_of(predictions) == Element::float64;
  const Element real = real_element(is_double);
  const std::size_t n = targets.size(), classes = class_numbers ? predictions.shape(1) : 1;
  return {is_double,
          n,
          classes,
          readable(targets, class_numbers ? Element::int64 : real, n),
          readable(predictions, real, n * classes),
          weights.is_none() ? nullptr : readable(weights, real, n)};
}

void* output_for(const Examples& examples, const py::object& out) {
  if (out.is_none()) return nullptr;
  return writable(out, real_element(examples.is_double), examples.n * examples.classes);
}

class ScalarLoss {
 public:
  ScalarLoss(const std::string& name, double parameter)
      : id_(find_by_name(loss_kernels().losses, loss_kernels().loss_count, name)),
        parameter_(parameter) {}

  double evaluate(const py::array& y, const py::array& pred, const py::object& weights,
                  double scale, const py::object& gradient) const {
    const Examples examples = examples_of(y, pred, weights, false);
    void* const out = output_for(examples, gradient);
    const ReleaseGil release(examples.n);
    check_labels(examples);
    return loss_kernels().evaluate(id_, parameter_, examples, scale, out);
  }

  void subdifferential(const py::array& y, const py::array& pred, const py::object& weights,
                       const py::array& lower, const py::array& upper) const {
    const Examples examples = examples_of(y, pred, weights, false);
    void *const low = output_for(examples, lower), *const high = output_for(examples, upper);
    const ReleaseGil release(examples.n);
    check_labels(examples);
    loss_kernels().subdifferential(id_, parameter_, examples, low, high);
  }

 private:
  void check_labels(const Examples& examples) const {
    if (loss_kernels().losses[id_].signed_labels && !loss_kernels().labels_are_signs(examples)) {
      throw py::value_error(
          "this loss needs labels of -1 or 1; for labels of 0 or 1 use 2 * y - 1");
    }
  }

  int id_;
  double parameter_;
};

double cross_entropy(const py::array& y, const py::array& logits, const py::object& weights,
                     double scale, const py::object& gradient) {
  Examples examples = examples_of(y, logits, weights, true);
  void* const out = output_for(examples, gradient);
  // The kernel indexes by the labels, so it gets a copy that no other thread can change.
  const auto* const given = static_cast<const std::int64_t*>(examples.targets);
  const std::vector<std::int64_t> labels(given, given + examples.n);
  for (const std::int64_t label : labels) {
    if (std::uint64_t(label) >= examples.classes) {
      throw py::value_error("class number " + std::to_string(label) + " is out of range for " +
                            std::to_string(examples.classes) + " classes");
    }
  }
  if (labels.empty()) return 0;
  examples.targets = labels.data();
  const ReleaseGil release(examples.n * examples.classes);
  return loss_kernels().cross_entropy(examples, scale, out);
}

}  // namespace

void bind_losses(py::module_& module) {
  py::class_<ScalarLoss>(module, "ScalarLoss")
      .def(py::init<const std::string&, double>())
      .def("evaluate", &ScalarLoss::evaluate)
      .def("subdifferential", &ScalarLoss::subdifferential);
  module.def("cross_entropy", &cross_entropy);
}

}  // namespace downslope
