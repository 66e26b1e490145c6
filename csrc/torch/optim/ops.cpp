// The optimiser's operators. They run eagerly and under no_grad, on tensors of any devices.
#include "list.h"

namespace turbofan::optim {
namespace {

using OptionalTensors = c10::List<OptionalTensor>;

// tfan_gradient's fields. Each list is empty, or has one item for all gradients, or one for each.
struct Scaling {
    const OptionalTensors &loss_scales, &norms;
    c10::ArrayRef<double> max_norms;

    template <typename Item, typename Items> static Item item(const Items &items, size_t i) {
        TORCH_CHECK_VALUE(items.size() < 2 || i < items.size(), "gradient ", i, " has no scaling");
        return items.empty() ? Item() : Item(items[items.size() == 1 ? 0 : i]);
    }

    template <typename Entry>
    tfan_gradient of(size_t i, tfan_vector values, int64_t elements, List<Entry> &list) const {
        return {values,
                elements,
                list.take_chunks(elements),
                list.number("the loss scale", item<OptionalTensor>(loss_scales, i)),
                list.number("the norm", item<OptionalTensor>(norms, i)),
                static_cast<float>(item<double>(max_norms, i))};
    }
};

// The sum of squares and the count of zeros, on the first gradient's device.
template <bool Overwrites, bool IsMeta>
std::tuple<Tensor, Tensor> scan(at::TensorList grads, const OptionalTensors &loss_scales,
                                const OptionalTensors &norms, c10::ArrayRef<double> max_norms) {
    const Scaling scaling{loss_scales, norms, max_norms};
    const auto results_on = [](c10::Device device) {
        const at::TensorOptions options(device);
        return std::tuple(at::empty({}, options.dtype(at::kFloat)),
                          at::empty({}, options.dtype(at::kLong)));
    };
    TORCH_CHECK_VALUE(!grads.empty(), "there are no gradients; there must be at least one");
    for (const Tensor &g : grads) check_floating("a gradient", g, "itself", g);
    const c10::Device home = grads[0].device();
    if (IsMeta) return results_on(home);

    std::vector<List<tfan_gradient>> lists;
    for (size_t i = 0; i < grads.size(); i++) {
        const Tensor &g = grads[i];
        auto &list = list_for(lists, g);
        const tfan_vector values = Overwrites ? list.update("a gradient", g, g) : list.read(g, g);
        list.entries.push_back(scaling.of(i, values, g.numel(), list));
    }
    Tensor all_squares, all_zeros;
    for (auto &list : lists) {
        const auto [squares, zeros] = results_on(list.device);
        Call call(squares);
        const tfan_scan_gradients_params p{list.send(), static_cast<float *>(data_of(squares)),
                                           static_cast<int64_t *>(data_of(zeros)), Overwrites};
        size_t bytes = 0;
        raise_unless_ok(tfan_scan_gradients_workspace(&p, &call.device, &bytes));
        raise_unless_ok(tfan_scan_gradients(&p, &call.device, call.workspace(bytes)));
        list.finish();
        all_squares = all_squares.defined() ? all_squares.add_(squares.to(home)) : squares;
        all_zeros = all_zeros.defined() ? all_zeros.add_(zeros.to(home)) : zeros;
    }
    return {all_squares, all_zeros};
}

// A group's numbers, in the order of the operator's `settings`.
enum Setting { SIZE, LR, BETA1, BETA2, EPS, WEIGHT_DECAY, IS_DECOUPLED, SETTINGS };

tfan_adamw_options options_of(c10::ArrayRef<double> group) {
    const tfan_adamw_options options{.lr = group[LR],
                                     .beta1 = group[BETA1],
                                     .beta2 = group[BETA2],
                                     .eps = group[EPS],
                                     .weight_decay = group[WEIGHT_DECAY],
                                     .coupled_decay = group[IS_DECOUPLED] == 0};
    raise_unless_ok(tfan_check_adamw_options(&options));
    return options;
}

// A tfan_state's tensors. Its format goes by its dtype, and remainders are int16.
struct State {
    const char *name;
    const Tensor &values;
    OptionalTensor scales;

    [[nodiscard]] bool is_remainders() const { return values.scalar_type() == at::kShort; }

    void check(const char *owner, const Tensor &param, bool takes_remainders) const {
        if (is_remainders() && takes_remainders)
            check_on_device(name, values, owner, param);
        else
            check_floating(name, values, owner, param);
        check_shape(name, values, param.sym_sizes(), "like its parameter");
        TORCH_CHECK_TYPE(scales.has_value() == (values.scalar_type() == at::kHalf), name, " is ",
                         dtype_name(values.scalar_type()),
                         "; it must be float32 or bfloat16, or float16 with scales");
        if (!scales) return;
        check_dtype("a state's scales", *scales, at::kFloat, owner, param);
        check_shape(
            "a state's scales", *scales,
            {(values.sym_numel() + (int64_t{TFAN_STATE_GROUP} - 1)) / int64_t{TFAN_STATE_GROUP}},
            "one for each group");
        TORCH_CHECK_VALUE(param.is_contiguous() && scales->is_contiguous(), name,
                          " has scales, so they and its parameter must be contiguous");
    }

    [[nodiscard]] tfan_state at(void *data) const {
        return {data, is_remainders() ? TFAN_STATE_REMAINDER : tfan_state_format(dtype_of(values)),
                scales ? static_cast<float *>(data_of(*scales)) : nullptr};
    }

    template <typename Entry> tfan_state updated(List<Entry> &list, const Tensor &like) const {
        if (scales) claim_for_writing(name, *scales);
        return at(list.update(name, values, like).data);
    }
};

struct Parameter {
    const Tensor &param, &grad;
    State weight, exp_avg, exp_avg_sq;
    const Tensor &step;

    void check() const {
        const char *owner = "its parameter";
        check_floating("a parameter", param, owner, param);
        check_floating("a gradient", grad, owner, param);
        check_shape("a gradient", grad, param.sym_sizes(), "like its parameter");
        weight.check(owner, param, param.scalar_type() == at::kBFloat16);
        exp_avg.check(owner, param, false);
        exp_avg_sq.check(owner, param, false);
        check_dtype("step", step, at::kFloat, owner, param);
        check_shape("step", step, {}, "being one count");
    }

    // The gradient is left to the caller.
    tfan_adamw_tensor entry(List<tfan_adamw_tensor> &list) const {
        const bool has_master = param.scalar_type() != at::kFloat;
        return {.gradient = {},
                .weight = weight.updated(list, param),
                .rounded = has_master ? list.update("a parameter", param, param) : tfan_vector{},
                .exp_avg = exp_avg.updated(list, param),
                .exp_avg_sq = exp_avg_sq.updated(list, param),
                .step = static_cast<float *>(list.update("step", step, step).data),
                .options = {}};
    }
};

// `weights` has each 16-bit parameter's master, and each fp32 parameter itself. The parameters come
// by groups, each of which has an item of `lrs` and a row of `settings`. `scales` has an item for
// each float16 state, in the order of the parameters and then of the arguments.
template <bool IsMeta>
void adamw(at::TensorList params, at::TensorList grads, at::TensorList weights,
           at::TensorList exp_avgs, at::TensorList exp_avg_sqs, at::TensorList steps,
           const OptionalTensors &lrs, c10::ArrayRef<double> settings,
           const OptionalTensors &loss_scales, const OptionalTensors &norms,
           c10::ArrayRef<double> max_norms, const OptionalTensor &skip, bool trusts_weights,
           const std::optional<c10::List<Tensor>> &scales) {
    const Scaling scaling{loss_scales, norms, max_norms};
    std::vector<List<tfan_adamw_tensor>> lists;
    size_t i = 0, scaled = 0;
    const auto state = [&](const char *name, const Tensor &t) {
        const bool has_scales = t.scalar_type() == at::kHalf && scales && scaled < scales->size();
        return State{name, t, has_scales ? OptionalTensor(scales->get(scaled++)) : std::nullopt};
    };
    for (size_t group = 0; group < lrs.size(); group++) {
        const c10::ArrayRef<double> row = settings.slice(group * SETTINGS, SETTINGS);
        const tfan_adamw_options options = options_of(row);
        const OptionalTensor lr = lrs[group];
        for (const size_t end = i + static_cast<size_t>(row[SIZE]); i < end; i++) {
            const Parameter p{params.at(i),
                              grads.at(i),
                              state("a weight", weights.at(i)),
                              state("exp_avg", exp_avgs.at(i)),
                              state("exp_avg_sq", exp_avg_sqs.at(i)),
                              steps.at(i)};
            p.check();
            if (IsMeta) continue;
            auto &list = list_for(lists, p.param);
            tfan_adamw_tensor &entry = list.entries.emplace_back(p.entry(list));
            entry.gradient = scaling.of(i, list.read(p.grad, p.param), p.param.numel(), list);
            entry.options = options;
            entry.options.device_lr = list.number("lr", lr);
        }
    }
    for (auto &list : lists) {
        const Call call(at::empty({0}, at::TensorOptions(list.device)));
        const tfan_adamw_params p{list.send(), list.number("found_inf", skip), trusts_weights};
        raise_unless_ok(tfan_adamw(&p, &call.device));
        list.finish();
    }
}

// `param` is the bf16 parameter that remainders belong to.
template <bool IsMeta>
void copy_state(const Tensor &target, const OptionalTensor &target_scales, const Tensor &source,
                const OptionalTensor &source_scales, const Tensor &param) {
    const State to{"the state", target, target_scales}, from{"its source", source, source_scales};
    for (const State *s : {&to, &from})
        s->check("its parameter", param, param.scalar_type() == at::kBFloat16);
    if (IsMeta) return;
    check_distinct(to.name, target, from.name, source);
    List<tfan_copy_state_params> list{param.device()};
    const tfan_copy_state_params p{to.updated(list, param), from.at(list.read(source, param).data),
                                   list.read(param, param).data, param.numel()};
    const Call call(param);
    raise_unless_ok(tfan_copy_state(&p, &call.device));
    list.finish();
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    const std::string scaling = "Tensor?[] loss_scales, Tensor?[] norms, float[] max_norms";
    define(library,
           ("_scan_gradients(Tensor[] grads, " + scaling + ") -> (Tensor, Tensor)").c_str());
    implement<scan<false, false>, scan<false, true>>(library, "_scan_gradients");

    define(library,
           ("_scale_gradients(Tensor(a!)[] grads, " + scaling + ") -> (Tensor, Tensor)").c_str());
    implement<scan<true, false>, scan<true, true>>(library, "_scale_gradients");

    define(library,
           ("_adamw(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] weights, "
            "Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] steps, "
            "Tensor?[] lrs, float[] settings, " +
            scaling + ", Tensor? skip, bool trusts_weights, Tensor(f!)[]? scales=None) -> ()")
               .c_str());
    implement<adamw<false>, adamw<true>>(library, "_adamw");

    define(library, "_copy_state(Tensor(a!) target, Tensor(b!)? target_scales, Tensor source, "
                    "Tensor? source_scales, Tensor param) -> ()");
    implement<copy_state<false>, copy_state<true>>(library, "_copy_state");
}

} // namespace
} // namespace turbofan::optim
