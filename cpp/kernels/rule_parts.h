// What the update rules are made of.
//
// A rule is built for one step from its settings, the learning rate and the array's clock. Called
// with a gradient, that entry's state and, if it asks for one, a Site, it updates the state and
// returns a Move. Its constants have the type T, and the entries V, which is T or a Pack of it.
// To add one, write it in rules.h and name it in the list there.
#pragma once

#include "kernels/pack.h"
#include "kernels/step_api.h"

namespace downslope::DOWNSLOPE_ISA {

template <class T>
struct Move {
  T step;             // Subtracted from the weight.
  T denominator = 1;  // An adaptive rule's, for this entry. Its metric is one over that.
};

// What some rules need to know of an entry besides its gradient and its state.
template <class T>
struct Site {
  T weight;
  T given;  // The product of its row's and column's factors, or its transformed direction.
};

// Under a constant gradient g, a rule steps by gain · g / denominator. The soft threshold of `l1`
// is scaled in the same way, so the two balance exactly where g = ∓l1.
struct Response {
  double gain;
  double carry = 0, scalars[kMostScalars] = {};  // The clock's, after this step.
  double shrink = 0;          // The share of each weight that the rule itself takes away.
  double average_weight = 0;  // Of the new weights, in a first state that averages them.
};

// The share of each weight that is left after its decay.
template <class T>
DOWNSLOPE_INLINE T share_kept(const Job& job, const Response& rule) {
  return T(1 - job.group->lr * job.group->decoupled_decay - rule.shrink);
}

// √(r + inside) + outside. One of the two terms is zero.
template <class T>
struct Root {
  T inside, outside;

  Root(double eps, bool eps_inside, double r_scale = 1)
      : inside(eps_inside ? eps * r_scale : 0), outside(eps_inside ? 0 : eps * sqrt(r_scale)) {}

  template <class V>
  DOWNSLOPE_INLINE V operator()(V r) const {
    return sqrt(r + inside) + outside;
  }
};

// r ← decay · r + (1 - decay) · x, for x = g or g².
template <class T>
struct Decay {
  T keep, take;

  explicit Decay(double decay) : keep(decay), take(1 - decay) {}

  template <class V>
  DOWNSLOPE_INLINE V mean(V r, V g) const {
    return mul_add(keep, r, take * g);
  }
  template <class V>
  DOWNSLOPE_INLINE V mean_square(V r, V g) const {
    return mul_add(take * g, g, keep * r);
  }
};

// 1 - βᵗ, for the step that follows `clock`.
DOWNSLOPE_INLINE double bias_correction(double beta, Clock clock) {
  return 1 - __builtin_pow(beta, clock.steps + 1);
}

template <class Rule, class T>
DOWNSLOPE_INLINE Move<T> move_by(const Rule& rule, T g, T& first, T& second, T& third,
                                 Site<T> site) {
  if constexpr (std::is_invocable_v<Rule, T, T&, T&, T&, Site<T>>) {
    return rule(g, first, second, third, site);
  } else {
    return rule(g, first, second, third);
  }
}

// Calls body(k) for each of so many states, unrolled.
template <int States, class Body>
DOWNSLOPE_INLINE void each_state(Body body) {
  if constexpr (States > 0) each_state<States - 1>(body), body(States - 1);
}

template <class... Rules>
struct RuleList {
  static constexpr RuleInfo kInfo[] = {Rules::kInfo...};
  static constexpr int kCount = sizeof...(Rules);

  template <class... More>
  using With = RuleList<Rules..., More...>;

  // Calls visitor(rule) with rule number `wanted`, built for the step that follows `clock`.
  template <class Visitor>
  static void visit(int wanted, const Group& group, Clock clock, Visitor visitor) {
    int index = 0;
    (void)((index++ == wanted && (visitor(Rules(group.settings, group.lr, clock)), true)) || ...);
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
