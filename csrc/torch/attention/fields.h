// A schema has no structs, so an operator takes one as a run of arguments. A table of the struct's
// fields spells those out, and moves them on and off the dispatcher's stack.
#pragma once

#include <span>
#include <variant>

#include <ATen/core/stack.h>

#include "common/checks.h"

namespace turbofan::attention {

using torch::jit::Stack;

template <typename Struct> struct Field {
    using Member = std::variant<Tensor Struct::*, OptionalTensor Struct::*, double Struct::*,
                                std::optional<double> Struct::*, int64_t Struct::*, bool Struct::*,
                                std::array<bool, 5> Struct::*, std::string Struct::*>;
    static constexpr std::string_view SCHEMA_TYPES[std::variant_size_v<Member>] = {
        "Tensor", "Tensor?", "float", "float?", "int", "bool", "bool[5]", "str"};

    std::string_view name;
    Member member;
    std::string_view public_name = name;

    [[nodiscard]] std::string_view type() const { return SCHEMA_TYPES[member.index()]; }
    [[nodiscard]] bool is_tensor() const { return type().starts_with("Tensor"); }

    [[nodiscard]] c10::IValue get(const Struct &from) const {
        return std::visit([&](auto field) { return c10::IValue(from.*field); }, member);
    }

    // Optional members start empty, and None leaves them so.
    void set(Struct &to, c10::IValue &&value) const {
        if (value.isNone()) return;
        std::visit([&]<typename T>(T Struct::*field) { to.*field = std::move(value).to<T>(); },
                   member);
    }
};

// Such as "Tensor q, Tensor? k".
template <typename Table> std::string schema_of(const Table &fields) {
    std::string schema;
    for (const auto &field : fields)
        schema += c10::str(schema.empty() ? "" : ", ", field.type(), " ", field.name);
    return schema;
}

template <typename Struct, typename Table>
void push_fields(Stack &stack, const Table &fields, const Struct &from) {
    stack.reserve(40); // for all of an operator's arguments at once
    for (const auto &field : fields) stack.push_back(field.get(from));
}

// Members that are not in `fields` keep their defaults.
template <typename Struct, typename Table> Struct pop_fields(Stack &stack, const Table &fields) {
    Struct to;
    auto value = stack.end() - std::ssize(fields);
    for (const auto &field : fields) field.set(to, std::move(*value++));
    torch::jit::drop(stack, std::size(fields));
    return to;
}

} // namespace turbofan::attention
