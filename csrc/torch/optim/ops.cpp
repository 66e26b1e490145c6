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

struct Parameter {
    const Tensor &param, &grad, &weight, &exp_avg, &exp_avg_sq, &step;

    void check() const {
        const char *owner = "its parameter";
        check_floating("a parameter", param, owner, param);
        check_floating("a gradient", grad, owner, param);
        check_shape("a gradient", grad, param.sym_sizes(), "like its parameter");
        for (const auto &[name, t] : {std::pair{"a master weight", &weight},
                                      {"exp_avg", &exp_avg},
                                      {"exp_avg_sq", &exp_avg_sq}}) {
            check_dtype(name, *t, at::kFloat, owner, param);
            check_shape(name, *t, param.sym_sizes(), "like its parameter");
        }
        check_dtype("step", step, at::kFloat, owner, param);
        check_shape("step", step, {}, "being one count");
    }

    // The gradient is left to the caller.
    tfan_adamw_tensor entry(List<tfan_adamw_tensor> &list) const {
        const auto floats = [&](const char *name, const Tensor &t, const Tensor &like) {
            return static_cast<float *>(list.update(name, t, like).data);
        };
        const bool has_master = param.scalar_type() != at::kFloat;
        return {.gradient = {},
                .weight = floats("a parameter", weight, param),
                .rounded = has_master ? list.update("a parameter", param, param) : tfan_vector{},
                .exp_avg = list.update("exp_avg", exp_avg, param),
                .exp_avg_sq = list.update("exp_avg_sq", exp_avg_sq, param),
                .step = floats("step", step, step),
                .options = {}};
    }
};

// `weights` has each 16-bit parameter's master, and each fp32 parameter itself. The parameters come
// by groups, each of which has an item of `lrs` and a row of `settings`.
template <bool IsMeta>
void adamw(at::TensorList params, at::TensorList grads, at::TensorList weights,
           at::TensorList exp_avgs, at::TensorList exp_avg_sqs, at::TensorList steps,
           const OptionalTensors &lrs, c10::ArrayRef<double> settings,
           const OptionalTensors &loss_scales, const OptionalTensors &norms,
           c10::ArrayRef<double> max_norms, const OptionalTensor &skip, bool trusts_weights) {
    const Scaling scaling{loss_scales, norms, max_norms};
    std::vector<List<tfan_adamw_tensor>> lists;
    size_t i = 0;
    for (size_t group = 0; group < lrs.size(); group++) {
        const c10::ArrayRef<double> row = settings.slice(group * SETTINGS, SETTINGS);
        const tfan_adamw_options options = options_of(row);
        const OptionalTensor lr = lrs[group];
        for (const size_t end = i + static_cast<size_t>(row[SIZE]); i < end; i++) {
            const Parameter p{params.at(i),   grads.at(i),       weights.at(i),
                              exp_avgs.at(i), exp_avg_sqs.at(i), steps.at(i)};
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

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    const std::string scaling = "Tensor?[] loss_scales, Tensor?[] norms, float[] max_norms";
    define(library,
           ("_scan_gradients(Tensor[] grads, " + scaling + ") -> (Tensor, Tensor)").c_str());
    implement<scan<false, false>, scan<false, true>>(library, "_scan_gradients");

    define(library,
           ("_scale_gradients(Tensor(a!)[] grads, " + scaling + ") -> (Tensor, Tensor)").c_str());
    implement<scan<true, false>, scan<true, true>>(library, "_scale_gradients");

    define(library, ("_adamw(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] weights, "
                     "Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] steps, "
                     "Tensor?[] lrs, float[] settings, " +
                     scaling + ", Tensor? skip, bool trusts_weights) -> ()")
                        .c_str());
    implement<adamw<false>, adamw<true>>(library, "_adamw");
}

} // namespace
} // namespace turbofan::optim
