#include "fusion/index.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "ir/hash.h"

namespace envoi::fusion {
namespace {

std::int64_t floor_divide(std::int64_t value, std::int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

bool same(const AtomPtr& left, const AtomPtr& right) {
  return left == right || (left->hash == right->hash && *left == *right);
}

Index make_atom(Atom atom) {
  if (atom.min == atom.max) {
    return atom.min;
  }
  atom.hash = ir::hash_mix(static_cast<std::uint64_t>(atom.kind), atom.operand.hash());
  for (const std::int64_t part : {std::int64_t{atom.id}, atom.divisor, atom.modulus, atom.max}) {
    atom.hash = ir::hash_mix(atom.hash, part);
  }
  return Index(std::make_shared<const Atom>(std::move(atom)));
}

Index make_digit(const Index& operand, std::int64_t divisor, std::int64_t modulus) {
  const std::int64_t highest = operand.max() / divisor;
  if (modulus > highest) {
    modulus = 0;
  }
  if (modulus != 0) {
    return make_atom({Atom::Kind::Digit, 0, operand, divisor, modulus, 0, modulus - 1});
  }
  if (divisor == 1) {
    return operand;
  }
  const std::int64_t lowest = std::max<std::int64_t>(operand.min(), 0) / divisor;
  return make_atom({Atom::Kind::Digit, 0, operand, divisor, 0, lowest, highest});
}

/// The index itself, if it is one bare Digit.
const Atom* as_digit(const Index& index) {
  if (index.constant() != 0 || index.terms().size() != 1 || index.terms()[0].factor != 1) {
    return nullptr;
  }
  const Atom& atom = *index.terms()[0].atom;
  return atom.kind == Atom::Kind::Digit ? &atom : nullptr;
}

/// index == whole * unit + rest, where `whole` takes every term that it can, and the least value of
/// `rest` is from 0 to unit - 1.
struct Split {
  Index whole;
  Index rest;
};

Split split(const Index& index, std::int64_t unit) {
  Split parts{0, index.constant()};
  for (const Term& term : index.terms()) {
    if (term.factor % unit == 0) {
      parts.whole = parts.whole + Index(term.atom) * (term.factor / unit);
    } else {
      parts.rest = parts.rest + Index(term.atom) * term.factor;
    }
  }
  const std::int64_t carry = floor_divide(parts.rest.min(), unit);
  return {parts.whole + carry, parts.rest + -carry * unit};
}

/// A factor of `unit`, other than 1, below which nothing in `index` carries. 0 if there is none.
std::int64_t separating_factor(const Index& index, std::int64_t unit) {
  std::int64_t best = 0;
  for (const Term& term : index.terms()) {
    const std::int64_t factor = std::gcd(term.factor, unit);
    if (factor > std::max<std::int64_t>(best, 1) && split(index, factor).rest.max() < factor) {
      best = factor;
    }
  }
  return best;
}

/// Whether `high` is the digit that follows `low` in one number.
bool continues(const Term& low, const Term& high) {
  const Atom& first = *low.atom;
  const Atom& second = *high.atom;
  return first.kind == Atom::Kind::Digit && second.kind == Atom::Kind::Digit &&
         first.modulus != 0 && second.divisor == first.divisor * first.modulus &&
         high.factor == low.factor * first.modulus && first.operand == second.operand;
}

Index substitute(const Index& index, const std::function<Index(const AtomPtr&)>& leaf,
                 std::unordered_map<const Atom*, Index>& done) {
  Index result = index.constant();
  for (const Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    if (!done.contains(&atom)) {
      Index value;
      if (atom.kind == Atom::Kind::Digit) {
        value = divide(substitute(atom.operand, leaf, done), atom.divisor);
        value = atom.modulus == 0 ? value : modulo(value, atom.modulus);
      } else if (atom.kind == Atom::Kind::Clamp) {
        value = clamp(substitute(atom.operand, leaf, done), atom.min, atom.max);
      } else {
        value = leaf(term.atom);
      }
      done.emplace(&atom, std::move(value));
    }
    result = result + done.at(&atom) * term.factor;
  }
  return result;
}

std::ostream& operator<<(std::ostream& stream, const Atom& atom) {
  switch (atom.kind) {
    case Atom::Kind::Variable:
      return stream << 'i' << atom.id;
    case Atom::Kind::Computed:
      return stream << '%' << atom.id;
    case Atom::Kind::Clamp:
      return stream << "clamp(" << atom.operand << ", " << atom.min << ", " << atom.max << ')';
    case Atom::Kind::Digit:
      break;
  }
  stream << "((" << atom.operand << ')';
  if (atom.divisor != 1) {
    stream << " / " << atom.divisor;
  }
  if (atom.modulus != 0) {
    stream << " % " << atom.modulus;
  }
  return stream << ')';
}

}  // namespace

Index::Index(AtomPtr atom) : terms_{{1, std::move(atom)}} {}

std::int64_t Index::min() const {
  std::int64_t bound = constant_;
  for (const Term& term : terms_) {
    bound += term.factor * (term.factor > 0 ? term.atom->min : term.atom->max);
  }
  return bound;
}

std::int64_t Index::max() const {
  std::int64_t bound = constant_;
  for (const Term& term : terms_) {
    bound += term.factor * (term.factor > 0 ? term.atom->max : term.atom->min);
  }
  return bound;
}

std::uint64_t Index::hash() const {
  std::uint64_t hash = ir::hash_mix(0, constant_);
  for (const Term& term : terms_) {
    hash = ir::hash_mix(ir::hash_mix(hash, term.factor), term.atom->hash);
  }
  return hash;
}

bool Index::is_affine() const {
  return std::ranges::all_of(
      terms_, [](const Term& term) { return term.atom->kind == Atom::Kind::Variable; });
}

std::optional<std::int64_t> Index::stride(int variable) const {
  std::int64_t stride = 0;
  for (const Term& term : terms_) {
    const Atom& atom = *term.atom;
    if (atom.kind == Atom::Kind::Variable) {
      stride += atom.id == variable ? term.factor : 0;
    } else if (atom.kind == Atom::Kind::Computed || atom.operand.stride(variable) != 0) {
      return std::nullopt;
    }
  }
  return stride;
}

bool Index::operator==(const Index& other) const {
  const auto same_term = [](const Term& left, const Term& right) {
    return left.factor == right.factor && same(left.atom, right.atom);
  };
  return constant_ == other.constant_ && std::ranges::equal(terms_, other.terms_, same_term);
}

Index operator+(const Index& left, const Index& right) {
  Index sum = left;
  sum.constant_ += right.constant_;
  std::vector<Term>& terms = sum.terms_;
  for (const Term& term : right.terms_) {
    const auto like =
        std::ranges::find_if(terms, [&](const Term& other) { return same(term.atom, other.atom); });
    if (like == terms.end()) {
      const auto is_later = [&](const Term& other) { return other.atom->hash > term.atom->hash; };
      terms.insert(std::ranges::find_if(terms, is_later), term);
    } else if (like->factor == -term.factor) {
      terms.erase(like);
    } else {
      like->factor += term.factor;
    }
  }

  // Joining neighbouring digits is what lets a reshape undo a split into coordinates.
  for (const Term& low : terms) {
    for (const Term& high : terms) {
      if (continues(low, high)) {
        const Atom& first = *low.atom;
        const Index joined =
            make_digit(first.operand, first.divisor, first.modulus * high.atom->modulus);
        const Index replacement = joined * low.factor;
        const std::pair atoms(low.atom, high.atom);
        std::erase_if(terms, [&](const Term& term) {
          return term.atom == atoms.first || term.atom == atoms.second;
        });
        return sum + replacement;
      }
    }
  }
  return sum;
}

Index operator*(const Index& index, std::int64_t factor) {
  if (factor == 0) {
    return 0;
  }
  Index product = index;
  product.constant_ *= factor;
  for (Term& term : product.terms_) {
    term.factor *= factor;
  }
  return product;
}

Index variable(int id, std::int64_t extent) {
  return make_atom({.kind = Atom::Kind::Variable, .id = id, .max = extent - 1});
}

Index computed(int instruction, std::int64_t extent) {
  return make_atom({.kind = Atom::Kind::Computed, .id = instruction, .max = extent - 1});
}

Index divide(const Index& index, std::int64_t divisor) {
  if (divisor == 1) {
    return index;
  }
  const auto [whole, rest] = split(index, divisor);
  if (rest.max() < divisor) {
    return whole;
  }
  if (const Atom* digit = as_digit(rest); digit != nullptr && digit->modulus % divisor == 0) {
    return whole + make_digit(digit->operand, digit->divisor * divisor, digit->modulus / divisor);
  }
  if (const std::int64_t factor = separating_factor(rest, divisor); factor != 0) {
    return whole + divide(split(rest, factor).whole, divisor / factor);
  }
  return whole + make_digit(rest, divisor, 0);
}

Index modulo(const Index& index, std::int64_t modulus) {
  Index rest = split(index, modulus).rest;
  if (rest.max() < modulus) {
    return rest;
  }
  if (const Atom* digit = as_digit(rest); digit != nullptr && digit->modulus % modulus == 0) {
    return make_digit(digit->operand, digit->divisor, modulus);
  }
  if (const std::int64_t factor = separating_factor(rest, modulus); factor != 0) {
    const auto [high, low] = split(rest, factor);
    return modulo(high, modulus / factor) * factor + low;
  }
  return make_digit(rest, 1, modulus);
}

Index clamp(const Index& index, std::int64_t low, std::int64_t high) {
  if (index.min() >= low && index.max() <= high) {
    return index;
  }
  return make_atom({.kind = Atom::Kind::Clamp,
                    .operand = index,
                    .min = std::clamp(index.min(), low, high),
                    .max = std::clamp(index.max(), low, high)});
}

Index substitute(const Index& index, const std::function<Index(const AtomPtr&)>& leaf) {
  std::unordered_map<const Atom*, Index> done;
  return substitute(index, leaf, done);
}

std::ostream& operator<<(std::ostream& stream, const Index& index) {
  const char* separator = "";
  for (const Term& term : index.terms()) {
    stream << std::exchange(separator, " + ");
    if (term.factor != 1) {
      stream << term.factor << '*';
    }
    stream << *term.atom;
  }
  if (index.constant() != 0 || index.terms().empty()) {
    stream << separator << index.constant();
  }
  return stream;
}

}  // namespace envoi::fusion
