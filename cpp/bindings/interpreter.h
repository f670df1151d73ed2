// Letting go of the GIL, and calling back into Python, in a thread that may outlive the
// interpreter.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown, by unwinding its
// stack. Our destructors would then touch Python objects without the GIL, or abort the process. So
// such a thread sleeps for good instead, as it does from Python 3.14 on.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace downslope {

namespace py = pybind11;

// `call` must throw nothing, so that only the end of the thread can unwind it. This function is not
// inlined, since unwinding into a destructor would abort before it came here.
template <class Call>
[[gnu::noinline]] void park_if_ended_in(Call call) {
  struct Park {
    bool unwinding = true;
    ~Park() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } park;
  call();
  park.unwinding = false;
}

// function(arguments...), with the GIL.
template <class... Arguments>
py::object call_python(py::handle function, Arguments&&... arguments) {
  const py::tuple all = py::make_tuple(std::forward<Arguments>(arguments)...);
  PyObject* result = nullptr;
  park_if_ended_in([&] { result = PyObject_Call(function.ptr(), all.ptr(), nullptr); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Lets other Python threads run until the end of the scope, if the work is long enough to pay for
// taking the GIL back.
class ReleaseGil {
 public:
  explicit ReleaseGil(std::size_t values)
      : state_(values >= (1 << 17) ? PyEval_SaveThread() : nullptr) {}
  ReleaseGil(const ReleaseGil&) = delete;
  ~ReleaseGil() {
    if (state_) park_if_ended_in([state = state_] { PyEval_RestoreThread(state); });
  }

 private:
  PyThreadState* state_;
};

// Holds the GIL until the end of the scope, whether or not a ReleaseGil has let go of it.
class HoldGil {
 public:
  HoldGil() {
    park_if_ended_in([this] { state_ = PyGILState_Ensure(); });
  }
  HoldGil(const HoldGil&) = delete;
  ~HoldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace downslope
