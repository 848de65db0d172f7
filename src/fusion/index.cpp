#include "fusion/index.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "fusion/numbers.h"
#include "ir/hash.h"

namespace envoi::fusion {
namespace {

std::uint64_t hash_of(std::int64_t number) {
  return number;
}

std::uint64_t hash_of(const ir::Size& size) {
  return size.is_literal() ? size.value() : size.hash();
}

/// A multiple of `unit` to take from `least`, which leaves little and nothing negative.
std::int64_t carry_of(std::int64_t least, std::int64_t unit) {
  return floor_divide(least, unit);
}

ir::Size carry_of(const ir::Size& least, const ir::Size& unit) {
  const auto [quotient, remainder] = divide_terms(least, unit);
  if (surely_at_most(0, remainder)) {
    return quotient;
  }
  return surely_at_most(0, remainder + unit) ? quotient - 1 : floor_divide(least, unit);
}

template <class Number>
bool same(const BasicAtomPtr<Number>& left, const BasicAtomPtr<Number>& right) {
  return left == right || (left->hash == right->hash && *left == *right);
}

template <class Number>
BasicIndex<Number> make_atom(BasicAtom<Number> atom) {
  if (atom.min == atom.max) {
    return atom.min;
  }
  atom.hash = ir::hash_mix(static_cast<std::uint64_t>(atom.kind), atom.operand.hash());
  for (const Number& part : {Number(atom.id), atom.divisor, atom.modulus, atom.max}) {
    atom.hash = ir::hash_mix(atom.hash, hash_of(part));
  }
  return BasicIndex<Number>(std::make_shared<const BasicAtom<Number>>(std::move(atom)));
}

template <class Number>
BasicIndex<Number> make_digit(const BasicIndex<Number>& operand, NumberOf<Number> divisor,
                              NumberOf<Number> modulus) {
  const Number most = operand.max();
  if (modulus != 0 && !surely_less(most, divisor * modulus)) {
    return make_atom<Number>({AtomKind::Digit, 0, operand, divisor, modulus, 0, modulus - 1});
  }
  if (divisor == 1) {
    return operand;
  }
  const Number least = operand.min();
  const Number lowest = surely_at_most(divisor, least) ? carry_of(least, divisor) : 0;
  return make_atom<Number>(
      {AtomKind::Digit, 0, operand, divisor, 0, lowest, floor_divide(most, divisor)});
}

/// The index itself, if it is one bare Digit.
template <class Number>
const BasicAtom<Number>* as_digit(const BasicIndex<Number>& index) {
  if (index.constant() != 0 || index.terms().size() != 1 || index.terms()[0].factor != 1) {
    return nullptr;
  }
  const BasicAtom<Number>& atom = *index.terms()[0].atom;
  return atom.kind == AtomKind::Digit ? &atom : nullptr;
}

/// index == whole * unit + rest, where `whole` takes every term that it can, and `rest` is never
/// negative.
template <class Number>
struct Split {
  BasicIndex<Number> whole;
  BasicIndex<Number> rest;
};

template <class Number>
Split<Number> split(const BasicIndex<Number>& index, NumberOf<Number> unit) {
  Split<Number> parts{0, index.constant()};
  for (const BasicTerm<Number>& term : index.terms()) {
    if (const std::optional<Number> units = exact_quotient(term.factor, unit)) {
      parts.whole = parts.whole + BasicIndex<Number>(term.atom) * *units;
    } else {
      parts.rest = parts.rest + BasicIndex<Number>(term.atom) * term.factor;
    }
  }
  const Number carry = carry_of(parts.rest.min(), unit);
  return {parts.whole + carry, parts.rest + carry * unit * -1};
}

/// A factor of `unit` below which nothing in `index` carries. 1 if there is no other.
template <class Number>
Number separating_factor(const BasicIndex<Number>& index, NumberOf<Number> unit) {
  Number best = 1;
  for (const BasicTerm<Number>& term : index.terms()) {
    const Number factor = common_factor(term.factor, unit);
    if (estimate(factor) > estimate(best) && surely_less(split(index, factor).rest.max(), factor)) {
      best = factor;
    }
  }
  return best;
}

/// Whether `high` is the digit that follows `low` in one number.
template <class Number>
bool continues(const BasicTerm<Number>& low, const BasicTerm<Number>& high) {
  const BasicAtom<Number>& first = *low.atom;
  const BasicAtom<Number>& second = *high.atom;
  return first.kind == AtomKind::Digit && second.kind == AtomKind::Digit && first.modulus != 0 &&
         &low != &high && first.operand == second.operand &&
         second.divisor == first.divisor * first.modulus &&
         high.factor == low.factor * first.modulus;
}

/// The least that a term can be, or else the most.
template <class Number>
Number bound_of(const BasicTerm<Number>& term, bool is_least) {
  const BasicAtom<Number>& atom = *term.atom;
  if (const bool rises = surely_at_most(0, term.factor); rises || surely_at_most(term.factor, 0)) {
    return term.factor * (rises == is_least ? atom.min : atom.max);
  }
  const Number first = term.factor * atom.min;
  const Number last = term.factor * atom.max;
  return is_least ? minimum(first, last) : maximum(first, last);
}

/// Builds an index again, with other leaves and numbers.
template <class From, class To, class ReplaceLeaf, class ConvertNumber>
class Rebuilder {
 public:
  Rebuilder(const ReplaceLeaf& replace, const ConvertNumber& convert)
      : replace_(replace), convert_(convert) {}

  BasicIndex<To> operator()(const BasicIndex<From>& index) {
    BasicIndex<To> result = convert_(index.constant());
    for (const BasicTerm<From>& term : index.terms()) {
      if (!done_.contains(term.atom.get())) {
        done_.emplace(term.atom.get(), rebuild(term.atom));
      }
      result = result + done_.at(term.atom.get()) * convert_(term.factor);
    }
    return result;
  }

 private:
  BasicIndex<To> rebuild(const BasicAtomPtr<From>& atom) {
    if (atom->kind == AtomKind::Digit) {
      const BasicIndex<To> quotient = divide((*this)(atom->operand), convert_(atom->divisor));
      return atom->modulus == 0 ? quotient : modulo(quotient, convert_(atom->modulus));
    }
    if (atom->kind == AtomKind::Clamp) {
      return clamp((*this)(atom->operand), convert_(atom->min), convert_(atom->max));
    }
    return replace_(atom);
  }

  const ReplaceLeaf& replace_;
  const ConvertNumber& convert_;
  std::unordered_map<const BasicAtom<From>*, BasicIndex<To>> done_;
};

template <class To, class From, class ReplaceLeaf, class ConvertNumber>
BasicIndex<To> rebuild(const BasicIndex<From>& index, const ReplaceLeaf& replace,
                       const ConvertNumber& convert) {
  return Rebuilder<From, To, ReplaceLeaf, ConvertNumber>(replace, convert)(index);
}

template <class Number>
void print(std::ostream& stream, const BasicAtom<Number>& atom) {
  if (atom.kind == AtomKind::Clamp) {
    stream << "clamp(" << atom.operand << ", " << atom.min << ", " << atom.max << ')';
    return;
  }
  if (atom.kind != AtomKind::Digit) {
    stream << (atom.kind == AtomKind::Variable ? 'i' : '%') << atom.id;
    return;
  }
  stream << "((" << atom.operand << ')';
  if (atom.divisor != 1) {
    stream << " / " << atom.divisor;
  }
  if (atom.modulus != 0) {
    stream << " % " << atom.modulus;
  }
  stream << ')';
}

}  // namespace

template <class Number>
BasicIndex<Number>::BasicIndex(BasicAtomPtr<Number> atom) : terms_{{1, std::move(atom)}} {}

template <class Number>
Number BasicIndex<Number>::min() const {
  Number bound = constant_;
  for (const BasicTerm<Number>& term : terms_) {
    bound = bound + bound_of(term, true);
  }
  return bound;
}

template <class Number>
Number BasicIndex<Number>::max() const {
  Number bound = constant_;
  for (const BasicTerm<Number>& term : terms_) {
    bound = bound + bound_of(term, false);
  }
  return bound;
}

template <class Number>
std::uint64_t BasicIndex<Number>::hash() const {
  std::uint64_t hash = ir::hash_mix(0, hash_of(constant_));
  for (const BasicTerm<Number>& term : terms_) {
    hash = ir::hash_mix(ir::hash_mix(hash, hash_of(term.factor)), term.atom->hash);
  }
  return hash;
}

template <class Number>
bool BasicIndex<Number>::is_affine() const {
  return std::ranges::all_of(
      terms_, [](const BasicTerm<Number>& term) { return term.atom->kind == AtomKind::Variable; });
}

template <class Number>
std::optional<Number> BasicIndex<Number>::stride(int variable) const {
  Number stride = 0;
  for (const BasicTerm<Number>& term : terms_) {
    const BasicAtom<Number>& atom = *term.atom;
    if (atom.kind == AtomKind::Variable) {
      stride = atom.id == variable ? stride + term.factor : stride;
    } else if (atom.kind == AtomKind::Computed || atom.operand.stride(variable) != Number(0)) {
      return std::nullopt;
    }
  }
  return stride;
}

template <class Number>
bool BasicIndex<Number>::operator==(const BasicIndex& other) const {
  const auto same_term = [](const BasicTerm<Number>& left, const BasicTerm<Number>& right) {
    return left.factor == right.factor && same(left.atom, right.atom);
  };
  return constant_ == other.constant_ && std::ranges::equal(terms_, other.terms_, same_term);
}

template <class Number>
BasicIndex<Number> BasicIndex<Number>::plus(const BasicIndex& other) const {
  using OwnTerm = BasicTerm<Number>;
  BasicIndex sum = *this;
  sum.constant_ = constant_ + other.constant_;
  std::vector<OwnTerm>& terms = sum.terms_;
  for (const OwnTerm& term : other.terms_) {
    const auto like =
        std::ranges::find_if(terms, [&](const OwnTerm& own) { return same(term.atom, own.atom); });
    if (like == terms.end()) {
      const auto is_later = [&](const OwnTerm& own) { return own.atom->hash > term.atom->hash; };
      terms.insert(std::ranges::find_if(terms, is_later), term);
    } else if (like->factor = like->factor + term.factor; like->factor == 0) {
      terms.erase(like);
    }
  }

  // Joining neighbouring digits is what lets a reshape undo a split into coordinates.
  for (const OwnTerm& low : terms) {
    for (const OwnTerm& high : terms) {
      if (continues(low, high)) {
        const BasicAtom<Number>& first = *low.atom;
        const BasicIndex joined =
            make_digit(first.operand, first.divisor, first.modulus * high.atom->modulus);
        const BasicIndex replacement = joined * low.factor;
        const std::pair atoms(low.atom, high.atom);
        std::erase_if(terms, [&](const OwnTerm& term) {
          return term.atom == atoms.first || term.atom == atoms.second;
        });
        return sum + replacement;
      }
    }
  }
  return sum;
}

template <class Number>
BasicIndex<Number> BasicIndex<Number>::times(const Number& factor) const {
  if (factor == 0) {
    return 0;
  }
  BasicIndex product = *this;
  product.constant_ = constant_ * factor;
  for (BasicTerm<Number>& term : product.terms_) {
    term.factor = term.factor * factor;
  }
  return product;
}

template <class Number>
BasicIndex<Number> leaf(AtomKind kind, int id, const Number& extent) {
  return make_atom<Number>({.kind = kind, .id = id, .max = extent - 1});
}

template <class Number>
BasicIndex<Number> divide(const BasicIndex<Number>& index, NumberOf<Number> divisor) {
  if (divisor == 1) {
    return index;
  }
  const auto [whole, rest] = split(index, divisor);
  if (surely_less(rest.max(), divisor)) {
    return whole;
  }
  if (const BasicAtom<Number>* digit = as_digit(rest)) {
    if (const std::optional<Number> modulus = exact_quotient(digit->modulus, divisor)) {
      return whole + make_digit(digit->operand, digit->divisor * divisor, *modulus);
    }
  }
  if (const Number factor = separating_factor(rest, divisor); factor != 1) {
    return whole + divide(split(rest, factor).whole, floor_divide(divisor, factor));
  }
  return whole + make_digit(rest, divisor, 0);
}

template <class Number>
BasicIndex<Number> modulo(const BasicIndex<Number>& index, NumberOf<Number> modulus) {
  BasicIndex<Number> rest = split(index, modulus).rest;
  if (surely_less(rest.max(), modulus)) {
    return rest;
  }
  if (const auto* digit = as_digit(rest); digit && exact_quotient(digit->modulus, modulus)) {
    return make_digit(digit->operand, digit->divisor, modulus);
  }
  if (const Number factor = separating_factor(rest, modulus); factor != 1) {
    const auto [high, low] = split(rest, factor);
    return modulo(high, floor_divide(modulus, factor)) * factor + low;
  }
  return make_digit(rest, 1, modulus);
}

template <class Number>
BasicIndex<Number> clamp(const BasicIndex<Number>& index, NumberOf<Number> low,
                         NumberOf<Number> high) {
  const Number least = index.min();
  const Number most = index.max();
  const bool stays_above = surely_at_most(low, least);
  const bool stays_below = surely_at_most(most, high);
  if (stays_above && stays_below) {
    return index;
  }
  if (surely_at_most(high, least) || surely_at_most(most, low)) {
    return surely_at_most(high, least) ? high : low;
  }
  return make_atom<Number>({.kind = AtomKind::Clamp,
                            .operand = index,
                            .min = stays_above && surely_at_most(least, high) ? least : low,
                            .max = stays_below && surely_at_most(low, most) ? most : high});
}

template <class Number>
BasicIndex<Number> substitute(
    const BasicIndex<Number>& index,
    NumberOf<std::function<BasicIndex<Number>(const BasicAtomPtr<Number>&)>> replace) {
  return rebuild<Number>(index, replace, std::identity());
}

template <class Number>
std::ostream& operator<<(std::ostream& stream, const BasicIndex<Number>& index) {
  const char* separator = "";
  for (const BasicTerm<Number>& term : index.terms()) {
    stream << std::exchange(separator, " + ");
    if (term.factor != 1) {
      stream << term.factor << '*';
    }
    print(stream, *term.atom);
  }
  if (index.constant() != 0 || index.terms().empty()) {
    stream << separator << index.constant();
  }
  return stream;
}

template class BasicIndex<ir::Size>;
template Index leaf(AtomKind, int, const ir::Size&);
template Index divide(const Index&, const ir::Size&);
template Index modulo(const Index&, const ir::Size&);
template Index clamp(const Index&, const ir::Size&, const ir::Size&);
template Index substitute(const Index&, const std::function<Index(const AtomPtr&)>&);
template std::ostream& operator<<(std::ostream&, const Index&);

template class BasicIndex<std::int64_t>;
template bound::Index leaf(AtomKind, int, const std::int64_t&);
template bound::Index divide(const bound::Index&, const std::int64_t&);
template bound::Index modulo(const bound::Index&, const std::int64_t&);
template bound::Index clamp(const bound::Index&, const std::int64_t&, const std::int64_t&);
template bound::Index substitute(const bound::Index&,
                                 const std::function<bound::Index(const bound::AtomPtr&)>&);
template std::ostream& operator<<(std::ostream&, const bound::Index&);

}  // namespace envoi::fusion

envoi::bound::Index envoi::bound::bind(const fusion::Index& index, const ir::Bindings& bindings) {
  const auto evaluate = [&](const ir::Size& size) { return size.evaluate(bindings); };
  const auto bind_leaf = [&](const fusion::AtomPtr& atom) {
    return fusion::leaf(atom->kind, atom->id, evaluate(atom->max) + 1);
  };
  return fusion::rebuild<std::int64_t>(index, bind_leaf, evaluate);
}
